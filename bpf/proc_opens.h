/* What counts as an open below another process's directory in a procfs. */
#pragma once
#include "procfs.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct nameidata {
	struct path path;
	struct qstr last;
};
struct task_struct___walking {
	struct nameidata *nameidata;
};
struct file_operations___readable {
	void *llseek, *read, *write;
};
struct inode___readable {
	struct file_operations___readable *i_fop;
};
#pragma clang attribute pop

#define CALL_open CALL(2, 5, NO_NUMBER, 5)
#define CALL_openat CALL(257, 295, 56, 322)
#define CALL_openat2 CALL(437, 437, 437, 437)

INLINE bool is_open(struct pt_regs *registers)
{
	return IS_CALL(openat) || IS_CALL(open) || IS_CALL(openat2);
}

/* /proc/<pid>/task/<tid>/net/dev_snmp6/<device> is the deepest. */
#define MAX_DEPTH 7

/* The thread whose directory in the root of procfs holds `entry`, or NULL. */
INLINE struct pid *subject_of(struct dentry *entry)
{
	struct dentry *directory = LOAD(entry->d_parent), *above = LOAD(directory->d_parent);

	if (above == directory)
		return NULL;
#pragma unroll
	for (int depth = 0; depth < MAX_DEPTH; depth++) {
		struct dentry *next = LOAD(above->d_parent);

		if (next == above)
			break;
		directory = above;
		above = next;
	}
	return LOAD(CONTAINER_OF(LOAD(directory->d_inode), struct proc_inode, vfs_inode)->pid);
}

INLINE bool is_of_another_process(struct file *file)
{
	struct dentry *entry = LOAD(file->f_path.dentry);
	struct pid *subject = is_on_procfs(entry) ? subject_of(entry) : NULL;

	if (!subject)
		return false;
	struct task_struct *thread = CONTAINER_OF(LOAD(subject->tasks[PIDTYPE_PID].first), struct task_struct, pid_links);
	return LOAD(thread->tgid) != bpf_get_current_task_btf()->tgid;
}

/* Whether the current path walk has found its last name, as `inode`, below a process's directory. */
INLINE bool ends_walk_below_process(struct inode *inode)
{
	struct task_struct___walking *task = (void *)bpf_get_current_task_btf();
	struct nameidata *walk = READ(task->nameidata);
	char *rest = (char *)READ(walk->last.name) + READ(walk->last.len);
	struct file_operations___readable *operations = READ(((struct inode___readable *)inode)->i_fop);

	/* Only a slash may follow the last name. */
	if (READ(rest[0]) && READ(rest[1]))
		return false;
	/* A link has none of these, and nor has a new inode, which is reported once more when it is complete. */
	if (!READ(operations->llseek) && !READ(operations->read) && !READ(operations->write))
		return false;
	return READ(READ(READ(walk->path.dentry)->d_inode)->i_ino) != PROC_ROOT_INO;
}
