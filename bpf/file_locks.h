/* The members of a file lock, which Linux 6.9 moved. */
#pragma once
#include "kernel.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct file_lock___flat {
	void *fl_owner;
	struct file *fl_file;
};
struct file_lock_core {
	void *flc_owner;
	struct file *flc_file;
};
struct file_lock___nested {
	struct file_lock_core c;
};
#pragma clang attribute pop

#define LOCKS_MEMBER(lock, member) \
	(FIELD_EXISTS(struct file_lock___flat, fl_##member) ? READ(((struct file_lock___flat *)(lock))->fl_##member) : \
							      READ(((struct file_lock___nested *)(lock))->c.flc_##member))
#define LOCKS_FILE(lock) TYPED(struct file, LOCKS_MEMBER(lock, file))
