/*
 * The census: a count of each owner's live processes and of what they hold, taken by a walk over all threads.
 * Python empties it.
 */
#pragma once
#include "owner.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct rlimit___census {
	unsigned long rlim_cur, rlim_max;
};
struct signal_struct___census {
	int nr_threads;
	struct rlimit___census rlim[16];
};
struct task_struct___census {
	int exit_state;
};
struct mm_struct___census {
	struct task_struct *owner;
};
struct fdtable___census {
	unsigned long *open_fds;
};
#pragma clang attribute pop

struct headcount {
	/* In bytes. A page counts once for each process that maps it, so the largest process's share is kept too. */
	u64 rss, swap, anon, largest_anon, shared, largest_shared;
	u64 oldest_start;
	u32 oldest_pid, processes, threads, zombies;
	u32 forks; /* processes that have not called exec, and so may share anonymous pages */
	u32 open_files;
	u32 fullest_files, fullest_limit; /* of the process that is nearest to its limit of open files */
};
HASH(census, u32, struct headcount, 16384);
COUNTER(lost_census);

enum { MM_FILEPAGES, MM_ANONPAGES, MM_SWAPENTS, MM_SHMEMPAGES };
enum { EXIT_ZOMBIE = 0x20, PF_FORKNOEXEC = 0x40, RLIMIT_NOFILE = 7 };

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

INLINE u32 threads_of(struct task_struct *task)
{
	return ((struct signal_struct___census *)task->signal)->nr_threads;
}

INLINE bool is_zombie(struct task_struct *task)
{
	return ((struct task_struct___census *)task)->exit_state == EXIT_ZOMBIE && threads_of(task) == 1;
}

/* After vfork or CLONE_VM several processes have one address space. The kernel names one of them its owner. */
INLINE bool owns_memory(struct task_struct *task)
{
	if (!FIELD_EXISTS(struct mm_struct___census, owner))
		return task->mm != task->real_parent->mm;
	int owner = ((struct mm_struct___census *)task->mm)->owner->tgid;
	return !owner || owner == task->tgid;
}

/* NULL if the table is full. */
INLINE struct headcount *headcount_of(u32 owner)
{
	struct headcount *count = bpf_map_lookup_elem(&census, &owner);

	if (count)
		return count;
	struct headcount first = { .oldest_start = -1, .fullest_limit = 1 };
	bpf_map_update_elem(&census, &owner, &first, UPDATE_NOEXIST);
	count = bpf_map_lookup_elem(&census, &owner);
	if (!count)
		increment(&lost_census);
	return count;
}

INLINE struct headcount *count_process(struct task_struct *task, u32 owner)
{
	struct headcount *count = headcount_of(owner);
	u64 start = task->group_leader->start_time;

	if (!count)
		return NULL;
	count->processes++;
	if (start < count->oldest_start) {
		count->oldest_start = start;
		count->oldest_pid = task->tgid;
	}
	return count;
}

INLINE void count_memory(struct headcount *count, struct task_struct *task, u64 page_size)
{
	struct mm_struct *memory = task->mm;
	u64 anon = PAGES(memory, MM_ANONPAGES) * page_size, shared = PAGES(memory, MM_SHMEMPAGES) * page_size;

	count->rss += anon + shared + PAGES(memory, MM_FILEPAGES) * page_size;
	count->swap += PAGES(memory, MM_SWAPENTS) * page_size;
	count->anon += anon;
	count->shared += shared;
	count->forks += (task->group_leader->flags & PF_FORKNOEXEC) != 0;
	if (anon > count->largest_anon)
		count->largest_anon = anon;
	if (shared > count->largest_shared)
		count->largest_shared = shared;
}

/* Two nested loops of this length cover four million descriptors. */
#define BITMAP_STRIDE 256

VERIFIED_ALONE u32 count_bits(u64 address, u32 words)
{
	u32 bits = 0;

	for (u32 index = 0; index < BITMAP_STRIDE && index < words; index++)
		bits += __builtin_popcountll(READ(((u64 *)address)[index]));
	return bits;
}

VERIFIED_ALONE u32 count_bits_of_many(u64 address, u32 words)
{
	u32 bits = 0;

	for (u32 done = 0; done < BITMAP_STRIDE * BITMAP_STRIDE && done < words; done += BITMAP_STRIDE)
		bits += count_bits(address + done * sizeof(u64), words - done);
	return bits;
}

INLINE void count_open_files(struct headcount *count, struct task_struct *task)
{
	struct fdtable *table = task->files->fdt;
	u64 bitmap = (u64)READ(((struct fdtable___census *)table)->open_fds);
	u64 open = count_bits_of_many(bitmap, table->max_fds / 64);
	u32 limit = ((struct signal_struct___census *)task->signal)->rlim[RLIMIT_NOFILE].rlim_cur;

	count->open_files += open;
	if (open * count->fullest_limit > (u64)count->fullest_files * limit) {
		count->fullest_files = open;
		count->fullest_limit = limit;
	}
}
