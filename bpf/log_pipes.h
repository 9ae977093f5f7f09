/* Tells Python of each task whose output goes to one of Nomad's log FIFOs that is full. */
#pragma once
#include "owner.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct pipe_inode_info {
	u32 head, tail, max_usage, readers;
};
struct inode___pipe {
	u16 i_mode;
	struct pipe_inode_info *i_pipe;
};
struct seq_file___room {
	unsigned long size, count;
};
#pragma clang attribute pop

enum { S_IFMT = 0170000, S_IFIFO = 0010000 };

struct full_log {
	u64 inode;
	u32 owner;
	u32 tail; /* moves on whenever the reader has emptied a page */
};
SHARED(full_log);

/* Nomad calls them .TASK.stdout.fifo and .TASK.stderr.fifo. A full pipe within a task is its own business. */
INLINE bool is_log_fifo(struct file *file)
{
	struct dentry *entry = READ(file->f_path.dentry);
	u32 length = READ(entry->d_name.len);
	struct word end = {};

	if (length < 12)
		return false;
	bpf_probe_read_kernel(&end, 12, READ(entry->d_name.name) + length - 12);
	return EQUALS(end.text, ".stdout.fifo") || EQUALS(end.text, ".stderr.fifo");
}

INLINE bool report_full_log(struct bpf_iter__task *context, struct task_struct *task, u32 owner, u32 descriptor)
{
	struct file *file = file_of(task, descriptor);
	struct inode *inode = LOAD(file->f_inode);

	if ((READ(((struct inode___pipe *)inode)->i_mode) & S_IFMT) != S_IFIFO)
		return false;
	struct pipe_inode_info *pipe = READ(((struct inode___pipe *)inode)->i_pipe);
	struct full_log log = { .owner = owner, .tail = READ(pipe->tail) };
	/* Without a reader a write fails, and does not wait. */
	if (READ(pipe->head) - log.tail < READ(pipe->max_usage) || !READ(pipe->readers) || !is_log_fifo(file))
		return false;
	log.inode = READ(inode->i_ino);
	/* A walk in one call must not overflow its buffer. What it leaves out, the next walk by steps reports. */
	struct seq_file___room *output = (void *)context->meta->seq;
	if (context->task || output->count + sizeof(log) < output->size)
		bpf_seq_write(context->meta->seq, &log, sizeof(log));
	return true;
}

/* Returns whether there was one. */
INLINE bool report_full_logs(struct bpf_iter__task *context, struct task_struct *task, u32 owner)
{
	bool output = report_full_log(context, task, owner, 1);

	return report_full_log(context, task, owner, 2) || output;
}
