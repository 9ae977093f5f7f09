/* Each owner's live processes and their memory, summed by a walk over all threads. Python empties it. */
#pragma once
#include "owner.h"

struct headcount {
	u64 rss_pages, anon_pages, swap_pages;
	u64 oldest_start;
	u32 oldest_pid, processes;
};
HASH(census, u32, struct headcount, 16384);
COUNTER(lost_census);

enum { MM_FILEPAGES, MM_ANONPAGES, MM_SWAPENTS, MM_SHMEMPAGES };

/* A count that the kernel keeps in per-CPU batches can dip below zero. */
#define PAGES(memory, kind) \
	({ \
		s64 pages_ = FIELD_EXISTS(struct mm_struct___atomic, rss_stat) ? \
				     READ(((struct mm_struct___atomic *)(memory))->rss_stat.count[kind].counter) : \
				     (memory)->rss_stat[kind].count; \
		pages_ > 0 ? pages_ : 0; \
	})

/* One thread stands for each live process: the first, or the last if the first has ended. */
INLINE bool stands_for_process(struct task_struct *task)
{
	if (task->pid == task->tgid)
		return task->mm;
	return !task->group_leader->mm && task->mm && task->thread_node.next == &task->signal->thread_head;
}

INLINE void count_process(struct task_struct *task, u32 owner)
{
	struct headcount *count = bpf_map_lookup_elem(&census, &owner);
	struct mm_struct *memory = task->mm;
	u64 start = task->group_leader->start_time;

	if (!count) {
		struct headcount first = { .oldest_start = start, .oldest_pid = task->tgid };

		bpf_map_update_elem(&census, &owner, &first, UPDATE_NOEXIST);
		count = bpf_map_lookup_elem(&census, &owner);
		if (!count) {
			increment(&lost_census);
			return;
		}
	}
	count->processes++;
	if (start < count->oldest_start) {
		count->oldest_start = start;
		count->oldest_pid = task->tgid;
	}
	/* Until it execs, a child of vfork borrows its parent's memory. */
	if (task->vfork_done)
		return;
	u64 anon = PAGES(memory, MM_ANONPAGES);
	count->anon_pages += anon;
	count->rss_pages += anon + PAGES(memory, MM_FILEPAGES) + PAGES(memory, MM_SHMEMPAGES);
	count->swap_pages += PAGES(memory, MM_SWAPENTS);
}
