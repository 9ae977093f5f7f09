/* Tells signals/procscan_events.py where there may be a procfs to lock, and when a lock has to go. */
#pragma once
#include "mounts.h"
#include "procfs.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct list_head___both {
	struct list_head *prev;
};
struct mount___children {
	struct list_head mnt_mounts, mnt_child;
};
struct signal_struct___mounts {
	struct {
		int counter;
	} live;
};
struct file_lock_context {
	struct list_head flc_posix;
};
#pragma clang attribute pop

enum flag_name {
	CHANGED, /* a mount table may have; Python clears it */
	VACATED, /* a mount namespace may have ended; likewise */
	TRACED, /* Python has attached the tracepoint */
	FLAGS,
};
MAP(flags, MAP_ARRAY, u32, u32, FLAGS, 0);
/* A record is a namespace whose lock has to go, or 0. Any of them brings a survey, so one that does not fit is no loss. */
RINGBUF(changes, 64 * 1024 /* one page, on any kernel */);
/* The kernel numbers the versions of each namespace's mount table. */
MAP(versions, MAP_LRU_HASH, u32, u64, 4096, 0);
/* The namespaces whose procfs is locked only because nobody in them could unmount it. */
HASH(locked_namespaces, u32, u32, 8192);
/* Programs that started beside a procfs which no hook watched yet. */
COUNTER(lost_scans);

INLINE bool is_set(u32 name)
{
	u32 *value = bpf_map_lookup_elem(&flags, &name);

	return value && *value;
}

INLINE void set(u32 name)
{
	u32 *value = bpf_map_lookup_elem(&flags, &name);

	if (value && !*value)
		*value = true;
}

INLINE void announce(u32 namespace)
{
	if (!namespace && is_set(CHANGED))
		return;
	set(CHANGED);
	bpf_ringbuf_output(&changes, &namespace, sizeof(namespace), 0);
}

/* Returns the task's namespace. */
INLINE u32 compare_mounts(struct task_struct *task)
{
	struct mnt_namespace___mounts *table = MOUNTS_OF(task);
	u32 namespace = READ(table->ns.inum);
	u64 version = READ(table->event), *known = bpf_map_lookup_elem(&versions, &namespace);

	if (!known || *known != version) {
		bpf_map_update_elem(&versions, &namespace, &version, UPDATE_ANY);
		announce(0);
	}
	return namespace;
}

INLINE bool founds_pid_namespace(struct task_struct *task)
{
	struct pid_namespace___mounts *namespace = READ(NAMESPACES_OF(task)->pid_ns_for_children);

	return READ(namespace->level) && READ(namespace->child_reaper) == task;
}

INLINE bool is_locked(struct inode *inode)
{
	struct file_lock_context *locks = READ(inode->i_flctx);
	void *first = READ(locks->flc_posix.next);

	return first && first != (void *)locks + FIELD_OFFSET(struct file_lock_context, flc_posix);
}

/* `link` is a mount's place among its parent's children. */
INLINE bool is_unlocked_procfs(struct list_head *link)
{
	struct mount *mount = (void *)link - FIELD_OFFSET(struct mount___children, mnt_child);
	struct inode *root = READ(READ(mount->mnt.mnt_root)->d_inode);

	return READ(root->i_ino) == PROC_ROOT_INO && READ(READ(root->i_sb)->s_magic) == PROC_SUPER_MAGIC && !is_locked(root);
}

#define MAX_TOP_MOUNTS 64

/* Of the mounts on the task's root, and the newest on each of those: one procfs often covers another. */
INLINE bool has_unlocked_procfs(struct task_struct *task)
{
	u32 children = FIELD_OFFSET(struct mount___children, mnt_mounts);
	void *root = (void *)READ(READ(((struct task_struct___mounts *)task)->fs)->root.mnt) -
		     FIELD_OFFSET(struct mount, mnt);
	struct list_head *head = root + children, *link = READ(head->next);

#pragma nounroll
	for (int count = 0; count < MAX_TOP_MOUNTS && link != head; count++, link = READ(link->next)) {
		struct list_head___both *above = (void *)link - FIELD_OFFSET(struct mount___children, mnt_child) + children;
		struct list_head *newest = READ(above->prev);

		if (is_unlocked_procfs(link) || (newest != (void *)above && is_unlocked_procfs(newest)))
			return true;
	}
	return false;
}

/* A container, or a service that init starts, is about to mount a procfs of its own. */
SEC("tp_btf/sched_process_fork")
int expect_mount(u64 *context)
{
	struct task_struct *parent = (void *)context[0], *child = (void *)context[1];

	if (child->pid == child->tgid && (parent->tgid == 1 || founds_pid_namespace(child)))
		announce(0);
	return 0;
}

#define CALL_mount CALL(165, 21, 40, 21)
#define CALL_unshare CALL(272, 310, 97, 337)
#define CALL_fsmount CALL(432, 432, 432, 432)

/* Mounting has no event. But each new mount gets a counter for every CPU, and little else asks for one. */
SEC("raw_tp/percpu_alloc_percpu")
int notice_mount(void *context)
{
	struct pt_regs *registers = callers_registers();

	if (registers && (IS_CALL(mount) || IS_CALL(unshare) || IS_CALL(fsmount)))
		announce(0);
	return 0;
}

SEC("tp_btf/sched_process_exec")
int mounts_at_exec(u64 *context)
{
	struct task_struct *task = (void *)context[0];
	u32 namespace = compare_mounts(task);

	if (bpf_map_lookup_elem(&locked_namespaces, &namespace) && may_unmount(task))
		announce(namespace);
	if (is_set(CHANGED) && !is_set(TRACED) && has_unlocked_procfs(task))
		increment(&lost_scans);
	return 0;
}

/* The last process of a namespace has its parent in another. */
SEC("tp_btf/sched_process_exit")
int mounts_at_exit(u64 *context)
{
	struct task_struct *task = (void *)context[0];

	if (READ(((struct signal_struct___mounts *)task->signal)->live.counter))
		return 0;
	if (compare_mounts(task) != READ(MOUNTS_OF(task->real_parent)->ns.inum))
		set(VACATED);
	return 0;
}

struct mount_user {
	u64 version;
	u32 namespace, thread;
	bool is_being_set_up, may_unmount;
};
SHARED(mount_user);
#define PF_FORKNOEXEC 0x40
/* The first process of some sandboxes never calls exec. */
#define MAX_SETUP_NANOSECONDS 30000000000

SEC("iter/task")
int list_mount_users(struct bpf_iter__task *context)
{
	struct task_struct *task = context->task;

	if (!task || task->flags & (PF_KTHREAD | 0x4 /* PF_EXITING */) || !task->nsproxy)
		return 0;
	if (task->pid != task->tgid && task->nsproxy == task->group_leader->nsproxy)
		return 0;
	struct mnt_namespace___mounts *table = MOUNTS_OF(task);
	struct mount_user user;
	__builtin_memset(&user, 0, sizeof(user));
	user.version = READ(table->event);
	user.namespace = READ(table->ns.inum);
	user.thread = task->pid;
	user.is_being_set_up = task->flags & PF_FORKNOEXEC && founds_pid_namespace(task) &&
			       bpf_ktime_get_ns() - task->start_time < MAX_SETUP_NANOSECONDS;
	user.may_unmount = may_unmount(task);
	bpf_map_update_elem(&versions, &user.namespace, &user.version, UPDATE_ANY);
	bpf_seq_write(context->meta->seq, &user, sizeof(user));
	return 0;
}
