/* Finds who keeps the root of a procfs open, and so could list it again without the close that a lock reports. */
#pragma once
#include "procfs.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct file___keepers {
	u32 f_flags;
};
struct inode___keepers {
	struct {
		int counter;
	} i_readcount;
};
struct bpf_iter__task_file___keepers {
	struct bpf_iter_meta *meta;
	u32 fd;
};
#pragma clang attribute pop

struct kept_root {
	u32 pid, descriptor;
};
SHARED(kept_root);
/* One cannot be listed. The other marks the descriptors that hold an allocscope's locks. */
enum { O_PATH = 010000000, O_APPEND = 02000 };

INLINE struct file *root_in(struct bpf_iter__task_file *context)
{
	struct file *file = context->file;

	return file && file->f_inode->i_ino == PROC_ROOT_INO && is_root_of_procfs(file) ? file : NULL;
}

INLINE void list_descriptor(struct bpf_iter__task_file *context)
{
	struct bpf_iter__task_file___keepers *position = (void *)context;
	struct task_struct *task = context->task;
	struct kept_root kept = { task ? task->tgid : 0, position->fd };

	bpf_seq_write(position->meta->seq, &kept, sizeof(kept));
}

/* Over our own descriptors: those whose procfs someone else has open too. It spares the walk over everyone's. */
SEC("iter/task_file")
int list_shared_roots(struct bpf_iter__task_file *context)
{
	struct file *file = root_in(context);

	if (file && READ(((struct inode___keepers *)file->f_inode)->i_readcount.counter) > 1)
		list_descriptor(context);
	return 0;
}

SEC("iter/task_file")
int list_kept_roots(struct bpf_iter__task_file *context)
{
	struct file *file = root_in(context);

	if (file && !(READ(((struct file___keepers *)file)->f_flags) & (O_PATH | O_APPEND)))
		list_descriptor(context);
	return 0;
}
