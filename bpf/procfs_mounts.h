/* Tells signals/procfs_locks.py where there may be a procfs to lock, and who would list one unseen. */
#pragma once
#include "procfs.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct mnt_namespace___mounts {
	struct {
		u32 inum;
	} ns;
	u64 event;
};
struct pid_namespace___mounts {
	struct task_struct *child_reaper;
	u32 level;
};
struct nsproxy___mounts {
	struct mnt_namespace___mounts *mnt_ns;
	struct pid_namespace___mounts *pid_ns_for_children;
};
struct file___mounts {
	u32 f_flags;
};
struct bpf_iter__task_file___mounts {
	struct bpf_iter_meta *meta;
	u32 fd;
};
#pragma clang attribute pop

#define NAMESPACES_OF(task) ((struct nsproxy___mounts *)READ((task)->nsproxy))

/* A record says only that something has changed, so one that does not fit is no loss. */
RINGBUF(changes, 64 * 1024 /* one page, on any kernel */);
/* The kernel numbers the versions of each namespace's mount table. */
MAP(versions, MAP_LRU_HASH, u32, u64, 4096, 0);

INLINE void announce_change(void)
{
	u32 nothing = 0;

	bpf_ringbuf_output(&changes, &nothing, sizeof(nothing), 0);
}

INLINE void compare_mounts(struct task_struct *task)
{
	struct mnt_namespace___mounts *table = READ(NAMESPACES_OF(task)->mnt_ns);
	u32 namespace = READ(table->ns.inum);
	u64 version = READ(table->event), *known = bpf_map_lookup_elem(&versions, &namespace);

	if (known && *known == version)
		return;
	bpf_map_update_elem(&versions, &namespace, &version, UPDATE_ANY);
	announce_change();
}

INLINE bool founds_pid_namespace(struct task_struct *task)
{
	struct pid_namespace___mounts *namespace = READ(NAMESPACES_OF(task)->pid_ns_for_children);

	return READ(namespace->level) && READ(namespace->child_reaper) == task;
}

/* A container, or a service that init starts, is about to mount a procfs of its own. */
SEC("tp_btf/sched_process_fork")
int expect_mount(u64 *context)
{
	struct task_struct *parent = (void *)context[0], *child = (void *)context[1];

	if (child->pid == child->tgid && (parent->tgid == 1 || founds_pid_namespace(child)))
		announce_change();
	return 0;
}

/* Whatever has mounted something goes on to start a program, or ends. */
SEC("tp_btf/sched_process_exec")
int mounts_at_exec(u64 *context)
{
	compare_mounts((void *)context[0]);
	return 0;
}

SEC("tp_btf/sched_process_exit")
int mounts_at_exit(u64 *context)
{
	compare_mounts((void *)context[0]);
	return 0;
}

struct mount_user {
	u64 version;
	u32 namespace, thread, is_being_set_up;
};
SHARED(mount_user);
#define PF_FORKNOEXEC 0x40
/* The first process of some sandboxes never calls exec. */
#define MAX_SETUP_NANOSECONDS 30000000000

SEC("iter/task")
int list_mount_users(struct bpf_iter__task *context)
{
	struct task_struct *task = context->task;

	if (!task || task->flags & PF_KTHREAD || !task->nsproxy)
		return 0;
	if (task->pid != task->tgid && task->nsproxy == task->group_leader->nsproxy)
		return 0;
	struct mnt_namespace___mounts *table = READ(NAMESPACES_OF(task)->mnt_ns);
	struct mount_user user;
	__builtin_memset(&user, 0, sizeof(user));
	user.version = READ(table->event);
	user.namespace = READ(table->ns.inum);
	user.thread = task->pid;
	user.is_being_set_up = task->flags & PF_FORKNOEXEC && founds_pid_namespace(task) &&
			       bpf_ktime_get_ns() - task->start_time < MAX_SETUP_NANOSECONDS;
	bpf_map_update_elem(&versions, &user.namespace, &user.version, UPDATE_ANY);
	bpf_seq_write(context->meta->seq, &user, sizeof(user));
	return 0;
}

struct kept_root {
	u32 pid, descriptor;
};
SHARED(kept_root);
/* One cannot be listed. The other marks the descriptors that hold an allocscope's locks. */
enum { O_PATH = 010000000, O_APPEND = 02000 };

SEC("iter/task_file")
int list_kept_roots(struct bpf_iter__task_file *context)
{
	struct bpf_iter__task_file___mounts *position = (void *)context;
	struct task_struct *task = context->task;
	struct file *file = context->file;

	if (!task || !file || file->f_inode->i_ino != PROC_ROOT_INO || !is_root_of_procfs(file))
		return 0;
	struct kept_root kept = { task->tgid, position->fd };
	if (!(READ(((struct file___mounts *)file)->f_flags) & (O_PATH | O_APPEND)))
		bpf_seq_write(position->meta->seq, &kept, sizeof(kept));
	return 0;
}
