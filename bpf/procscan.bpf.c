/* Listings of the root of any procfs, and opens below another process's directory in one. */
enum { SCANS, OPENS };
#define COLUMNS 2
#define MAX_ROWS 16384
#include "counts.h"
#include "procfs.h"
#include "syscall.h"

/* /proc/<pid>/task/<tid>/net/dev_snmp6/<device> is the deepest. */
#define MAX_DEPTH 7

INLINE void count_scan(struct pt_regs *registers)
{
	struct task_struct *task = bpf_get_current_task_btf();

	if (starts_scan(file_of(task, ARGUMENT_1(task, registers))))
		add(row_of(owner_of(task), 0), SCANS, 1);
}
ON_ENTER(getdents, count_scan)
ON_ENTER(getdents64, count_scan)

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

INLINE void count_open(struct pt_regs *registers, long descriptor)
{
	if (descriptor < 0)
		return;
	struct task_struct *task = bpf_get_current_task_btf();
	struct dentry *entry = LOAD(file_of(task, descriptor)->f_path.dentry);
	struct pid *subject = is_on_procfs(entry) ? subject_of(entry) : NULL;
	if (!subject)
		return;
	struct task_struct *thread = CONTAINER_OF(LOAD(subject->tasks[PIDTYPE_PID].first), struct task_struct, pid_links);
	if (LOAD(thread->tgid) != task->tgid)
		add(row_of(owner_of(task), 0), OPENS, 1);
}
ON_EXIT(open, count_open)
ON_EXIT(openat, count_open)
ON_EXIT(openat2, count_open)
