/* Listings of the root of any procfs, and opens below it. signals/procscan.py chooses among the hooks. */
enum { SCANS, NAMESPACE_SCANS, OPENS };
#define COLUMNS 3
#define MAX_ROWS 16384
#include "counts.h"
#include "file_locks.h"
#include "proc_opens.h"
#include "procfs_keepers.h"
#include "procfs_mounts.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct proc_fs_info {
	struct pid_namespace___mounts *pid_ns;
};
struct super_block___procfs {
	struct proc_fs_info *s_fs_info;
};
#pragma clang attribute pop

INLINE void count_scan(struct file *file)
{
	struct super_block___procfs *procfs = (void *)LOAD(LOAD(file->f_inode)->i_sb);
	struct row *row = row_of(owner_of(bpf_get_current_task_btf()), 0);

	add(row, SCANS, 1);
	if (READ(READ(READ(procfs->s_fs_info)->pid_ns)->level))
		add(row, NAMESPACE_SCANS, 1);
}

INLINE void count_open(void)
{
	add(row_of(owner_of(bpf_get_current_task_btf()), 0), OPENS, 1);
}

AT_SCAN(count_scan(file))

/* Only procfs calls this, for each entry of a process that a path walk finds. */
SEC("fentry/security_task_to_inode")
int open_of_entry(u64 *context)
{
	struct task_struct *subject = (void *)context[0];
	struct pt_regs *registers = callers_registers();

	if (subject->tgid != bpf_get_current_task_btf()->tgid && registers && is_open(registers) &&
	    ends_walk_below_process((void *)context[1]))
		count_open();
	return 0;
}

/* The files in /proc/<pid>/net are the network namespace's, and are opened like those outside any process. */
SEC("fexit/proc_reg_open")
int open_in_net(u64 *context)
{
	if (!(int)context[2] && is_of_another_process((void *)context[1]))
		count_open();
	return 0;
}

/*
 * The open files whose listing was counted as it began, so that its close must not be. The value tells whether
 * that close will be seen. If not, Python deletes the entry before the tracepoint goes.
 */
MAP(counted, MAP_LRU_HASH, u64, u32, 1024, 0);

INLINE void count_traced_scan(struct file *file)
{
	if (!file)
		return;
	u32 close_is_seen = is_locked(LOAD(file->f_inode));
	u64 key = (u64)file;

	bpf_map_update_elem(&counted, &key, &close_is_seen, UPDATE_ANY);
	count_scan(file);
}

AT_EVERY_ENTRY(count_traced_scan(scan_begun_by(registers)))
AT_EVERY_EXIT(if (result >= 0 && is_open(registers) &&
		  is_of_another_process(file_of(bpf_get_current_task_btf(), result))) count_open())

/* Fires when anyone closes a file on which anyone holds a lock. At the last close, the file is the owner. */
SEC("raw_tp/locks_remove_posix")
int count_at_close(u64 *context)
{
	u64 key = (u64)LOCKS_MEMBER(context[1], file);
	struct file *file = TYPED(struct file, (void *)key);

	if ((u64)LOCKS_MEMBER(context[1], owner) != key || !is_root_of_procfs(file))
		return 0;
	if (bpf_map_lookup_elem(&counted, &key))
		bpf_map_delete_elem(&counted, &key);
	else if (LOAD(file->f_pos))
		count_scan(file);
	return 0;
}
