/* A task's mount namespace, and whether the task could unmount anything in it. */
#pragma once
#include "syscall.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct user_namespace___mounts {
	int level;
};
struct mnt_namespace___mounts {
	struct {
		u32 inum;
	} ns;
	struct user_namespace___mounts *user_ns;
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
struct cred___mounts {
	/* Its members changed in Linux 6.3, and its bits did not. */
	struct {
		u64 val;
	} cap_permitted;
	struct user_namespace___mounts *user_ns;
};
struct seccomp_filter___mounts {
	struct {
		unsigned long allow_native[1];
	} cache;
};
struct task_struct___mounts {
	struct {
		struct seccomp_filter___mounts *filter;
	} seccomp;
	struct fs_struct___mounts {
		struct path root;
	} *fs;
};
#pragma clang attribute pop

#define NAMESPACES_OF(task) ((struct nsproxy___mounts *)READ((task)->nsproxy))
#define MOUNTS_OF(task) READ(NAMESPACES_OF(task)->mnt_ns)

#define CAP_SYS_ADMIN 21
#define CALL_umount2 CALL(166, 52, 39, 52)

/* The kernel notes which calls a task's seccomp filters always allow. */
INLINE bool passes_seccomp(struct task_struct *task, u32 native, u32 compat)
{
	if (!FIELD_EXISTS(struct seccomp_filter___mounts, cache.allow_native))
		return true;
	struct seccomp_filter___mounts *filter = READ(((struct task_struct___mounts *)task)->seccomp.filter);
	u64 *allowed = (void *)filter + FIELD_OFFSET(struct seccomp_filter___mounts, cache.allow_native);

	return !filter || READ(allowed[native / 64]) >> native % 64 & 1;
}

/* `unshare --fork`, as the exec2 driver uses it, keeps its rights but only waits for the sandbox to end. */
INLINE bool only_waits(struct task_struct *task)
{
	struct task_struct *first = READ(READ(NAMESPACES_OF(task)->pid_ns_for_children)->child_reaper);
	struct word command;

	bpf_probe_read_kernel(&command, sizeof(command), task->comm);
	return EQUALS(command.text, "unshare") && READ(READ(first->real_parent)->pid) == READ(task->pid);
}

INLINE bool may_unmount(struct task_struct *task)
{
	struct cred___mounts *rights = (void *)READ(task->cred);
	u64 *permitted = (void *)rights + FIELD_OFFSET(struct cred___mounts, cap_permitted);

	/* What it may do in a user namespace of its own does not reach the mounts of an outer one. */
	return READ(*permitted) >> CAP_SYS_ADMIN & 1 && passes_seccomp(task, CALL_umount2) && !only_waits(task) &&
	       READ(READ(rights->user_ns)->level) <= READ(READ(MOUNTS_OF(task)->user_ns)->level);
}
