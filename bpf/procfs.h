/* What counts as a scan of /proc. */
#pragma once
#include "syscall.h"

#define PROC_SUPER_MAGIC 0x9fa0
#define PROC_ROOT_INO 1

INLINE bool is_on_procfs(struct dentry *entry)
{
	return LOAD(LOAD(entry->d_sb)->s_magic) == PROC_SUPER_MAGIC;
}

INLINE bool is_root_of_procfs(struct file *file)
{
	return LOAD(LOAD(file->f_inode)->i_ino) == PROC_ROOT_INO && is_on_procfs(LOAD(file->f_path.dentry));
}

#define CALL_getdents CALL(78, 141, NO_NUMBER, 141)
#define CALL_getdents64 CALL(217, 220, 61, 217)

INLINE bool is_listing(struct pt_regs *registers)
{
	return IS_CALL(getdents64) || IS_CALL(getdents);
}

/* The root of a procfs whose listing this call begins, or NULL. */
INLINE struct file *scan_begun_by(struct pt_regs *registers)
{
	if (!is_listing(registers))
		return NULL;
	struct file *file = file_argument(registers);
	return is_root_of_procfs(file) && !LOAD(file->f_pos) ? file : NULL;
}

/* With fentry: no other directory's listing reaches this function. The body has the `file`. */
#define AT_SCAN(body) \
	SEC("fentry/proc_root_readdir") int fentry_scan(u64 *context) \
	{ \
		struct file *file = (void *)context[0]; \
		if (!file->f_pos) \
			body; \
		return 0; \
	}
