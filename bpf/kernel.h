/* The kernel's structures, cut down to the members that are read. Offsets come from the host's BTF.
 * Test for members, never for types: libbpf 1.1 cannot do that without CAP_SYS_ADMIN.
 */
#pragma once
#include "abi.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct list_head {
	struct list_head *next;
};
struct hlist_node {
	struct hlist_node *next;
};
struct hlist_head {
	struct hlist_node *first;
};
typedef struct {
	u32 val;
} kuid_t;
typedef struct {
	s64 counter;
} atomic_long_t;

struct super_block {
	u32 s_dev;
	unsigned long s_magic;
};
struct inode {
	kuid_t i_uid;
	struct super_block *i_sb;
	unsigned long i_ino;
	struct file_lock_context *i_flctx;
	u32 i_generation;
};
struct qstr {
	u32 len;
	const unsigned char *name;
};
struct dentry {
	struct dentry *d_parent;
	struct qstr d_name;
	struct inode *d_inode;
	struct super_block *d_sb;
};
struct vfsmount {
	struct dentry *mnt_root;
};
struct mount {
	struct mount *mnt_parent;
	struct dentry *mnt_mountpoint;
	struct vfsmount mnt;
};
struct path {
	struct vfsmount *mnt;
	struct dentry *dentry;
};
struct file {
	struct path f_path;
	struct inode *f_inode;
	s64 f_pos;
};
struct kiocb {
	struct file *ki_filp;
};
struct fdtable {
	u32 max_fds;
	struct file **fd;
};
struct files_struct {
	struct fdtable *fdt;
};
struct pid {
	struct hlist_head tasks[4];
};
struct proc_inode {
	struct pid *pid;
	struct inode vfs_inode;
};

struct percpu_counter {
	s64 count;
};
struct mm_struct {
	unsigned long arg_start, arg_end, env_start, env_end;
	struct percpu_counter rss_stat[4];
};
/* Before Linux 6.2. */
struct mm_rss_stat {
	atomic_long_t count[4];
};
struct mm_struct___atomic {
	struct mm_rss_stat rss_stat;
};

struct kernfs_node {
	const char *name;
};
struct cgroup_subsys_state {
	struct cgroup *cgroup;
	struct cgroup_subsys_state *parent;
};
struct cgroup {
	struct cgroup_subsys_state self;
	struct kernfs_node *kn;
};
struct css_set {
	struct cgroup_subsys_state *subsys[1];
	struct cgroup *dfl_cgrp;
};

struct cred {
	kuid_t euid;
};
struct signal_struct {
	struct list_head thread_head;
	int group_exit_code;
	struct pid *pids[4];
	struct mm_struct *oom_mm;
};
struct thread_info {
	unsigned long flags;
	u32 status;
};
struct sched_entity {
	u64 sum_exec_runtime;
};
struct sched_info {
	u64 run_delay;
};
struct task_io_accounting {
	u64 read_bytes, write_bytes;
};
struct nsproxy {
	struct mnt_namespace *mnt_ns;
};
struct task_struct {
	struct thread_info thread_info;
	u32 flags;
	struct sched_entity se;
	struct sched_info sched_info;
	struct mm_struct *mm;
	int pid, tgid;
	struct task_struct *real_parent, *group_leader;
	struct hlist_node pid_links[4];
	struct list_head thread_node;
	struct completion *vfork_done;
	struct nsproxy *nsproxy;
	u64 start_time;
	const struct cred *cred;
	char comm[16];
	struct files_struct *files;
	struct signal_struct *signal;
	struct task_io_accounting ioac;
	struct css_set *cgroups;
};

struct pt_regs {
#if defined(TARGET_x86_64)
	unsigned long di, si, dx, r10, bx, cx, orig_ax;
#elif defined(TARGET_aarch64)
	u64 regs[31];
	u64 orig_x0;
	s32 syscallno;
#endif
};

struct sock_common {
	u16 skc_dport;
	u16 skc_family;
	volatile u8 skc_state;
};
struct sock {
	struct sock_common __sk_common;
	u16 sk_protocol;
	u8 sk_shutdown;
};
struct socket {
	struct sock *sk;
};
struct tcp_sock {
	u32 rcv_nxt, snd_nxt;
};

struct bpf_iter_meta {
	struct seq_file *seq;
};
struct bpf_iter__task {
	struct bpf_iter_meta *meta;
	struct task_struct *task;
};
struct bpf_iter__task_file {
	struct bpf_iter_meta *meta;
	struct task_struct *task;
	struct file *file;
};

#pragma clang attribute pop

enum cgroup_subsys_id { memory_cgrp_id };
enum { PIDTYPE_PID, PIDTYPE_TGID, PIDTYPE_PGID };
enum { PF_KTHREAD = 0x200000 };

/* The file behind one of the current task's descriptors, to be read with LOAD. All its members are 0 if there is none. */
INLINE struct file *file_of(struct task_struct *task, u32 descriptor)
{
	struct fdtable *table = task->files->fdt;
	/* Any structure that holds a pointer to a file serves as the type of a slot in the table. */
	struct file **slot = descriptor < table->max_fds ? &table->fd[descriptor] : NULL;

	return LOAD(CONTAINER_OF(slot, struct kiocb, ki_filp)->ki_filp);
}

INLINE long read_name(char *to, u32 size, struct dentry *entry)
{
	return bpf_probe_read_kernel_str(to, size, LOAD(entry->d_name.name));
}
