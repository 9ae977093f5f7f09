/* What counts as a scan of /proc. */
#pragma once
#include "kernel.h"

#define PROC_SUPER_MAGIC 0x9fa0
#define PROC_ROOT_INO 1

INLINE bool is_on_procfs(struct dentry *entry)
{
	return LOAD(LOAD(entry->d_sb)->s_magic) == PROC_SUPER_MAGIC;
}

/* Whether reading entries from `file` now begins a listing of the root of a procfs. */
INLINE bool starts_scan(struct file *file)
{
	return LOAD(LOAD(file->f_inode)->i_ino) == PROC_ROOT_INO && !LOAD(file->f_pos) &&
	       is_on_procfs(LOAD(file->f_path.dentry));
}
