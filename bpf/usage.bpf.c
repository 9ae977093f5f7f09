/*
 * CPU, disk, major faults and OOM kills. Each thread remembers what has been charged; a walk and its end add the
 * rest. The same walk takes the census.
 */
enum { CPU, WAIT, DISK_READ, DISK_WRITTEN, OOM_KILLS, MAJOR_FAULTS, CPU_BESIDE_TASK };
#define COLUMNS 7
#define MAX_ROWS 16384
#include "census.h"
#include "counts.h"
#include "log_pipes.h"

struct settings {
	u64 start; /* of allocscope, on the monotonic clock */
	u64 page_size;
};
SETTINGS(struct settings settings);

struct task_struct___faults {
	unsigned long maj_flt;
} __attribute__((preserve_access_index));

struct charged {
	struct row usage;
	u32 owner; /* a host process's name cannot be read any more when it is freed */
	u32 is_beside_task;
};
TASK_STORAGE(charges, struct charged);

#define SIGKILL 9

INLINE void read_usage(struct row *usage, struct task_struct *task)
{
	*usage = (struct row){ .column[CPU] = task->se.sum_exec_runtime };
	usage->column[CPU_BESIDE_TASK] = usage->column[CPU];
	usage->column[MAJOR_FAULTS] = ((struct task_struct___faults *)task)->maj_flt;
	if (FIELD_EXISTS(struct task_struct, sched_info.run_delay))
		usage->column[WAIT] = task->sched_info.run_delay;
	if (FIELD_EXISTS(struct task_io_accounting, read_bytes)) {
		usage->column[DISK_READ] = task->ioac.read_bytes;
		usage->column[DISK_WRITTEN] = task->ioac.write_bytes;
	}
	/* The OOM killer also marks a process that is exiting by itself. */
	if (task->pid == task->tgid && task->signal->oom_mm)
		usage->column[OOM_KILLS] = task->signal->group_exit_code == SIGKILL;
}

INLINE void charge_difference(struct task_struct *task, struct charged *charged)
{
	struct row usage, *row = NULL;

	read_usage(&usage, task);
	if (!charged->is_beside_task)
		usage.column[CPU_BESIDE_TASK] = 0;
#pragma unroll
	for (u32 column = 0; column < COLUMNS; column++) {
		u64 *cell = &charged->usage.column[column], before = *cell, now = usage.column[column];

		/* A walk and an exit may meet on one thread: only one of them moves the mark. */
		if (now <= before || __sync_val_compare_and_swap(cell, before, now) != before)
			continue;
		if (!row)
			row = row_of(charged->owner, 0);
		add(row, column, now - before);
	}
}

/* Returns the owner. */
INLINE u32 charge(struct task_struct *task)
{
	struct charged *charged = bpf_task_storage_get(&charges, task, NULL, 0);

	if (!charged) {
		struct charged first = {};

		if (task->start_time < settings.start)
			read_usage(&first.usage, task);
		charged = storage_of(&charges, task, &first);
		if (!charged) {
			increment(&lost_rows);
			return 0;
		}
	}
	charged->owner = usage_owner_of(task);
	charged->is_beside_task = ROLE_OF(charged->owner) == TASK && is_beside_task(task);
	charge_difference(task, charged);
	return charged->owner;
}

/* Most threads have slept since the last walk. An array says so with fewer cache misses than their storage. */
#define RUNTIME_SLOTS 32768
MAP(runtimes, MAP_ARRAY, u32, u64, RUNTIME_SLOTS, 0);

INLINE bool has_run(struct task_struct *task)
{
	u32 slot = (u32)task->pid % RUNTIME_SLOTS;
	u64 *seen = bpf_map_lookup_elem(&runtimes, &slot), now = task->se.sum_exec_runtime + task->start_time;

	if (!seen || *seen == now)
		return !seen;
	*seen = now;
	return true;
}

INLINE void look_again_next_time(struct task_struct *task)
{
	u32 slot = (u32)task->pid % RUNTIME_SLOTS;
	u64 *seen = bpf_map_lookup_elem(&runtimes, &slot);

	if (seen)
		*seen = 0;
}

/* A zombie counts for the parent that has not waited for it. That alone earns no host command a name. */
INLINE u32 owner_of_parent(struct task_struct *task)
{
	struct task_struct *parent = task->real_parent;
	struct identity *identity = bpf_task_storage_get(&identities, parent, NULL, 0);
	struct word command;

	if (identity && identity->owner)
		return identity->owner;
	read_command(&command, parent);
	u32 *named = bpf_map_lookup_elem(&host_names, &command);
	return named ? *named : OTHER_HOST_PROCESSES;
}

INLINE void visit(struct bpf_iter__task *context, struct task_struct *task)
{
	/* A thread that has never run may be getting its owner just now, and only one of us could make its storage. */
	if (!task->se.sum_exec_runtime)
		return;
	if (has_run(task)) {
		u32 owner = charge(task);

		/* Only a thread that has run can have filled its log, and then it sleeps. */
		if (ROLE_OF(owner) == TASK && report_full_logs(context, task, owner))
			look_again_next_time(task);
	}
	if (stands_for_process(task)) {
		struct headcount *count = count_process(task, usage_owner_of(task));

		if (!count)
			return;
		/* A first thread that has ended stays on the list. */
		count->threads += threads_of(task) - (task->pid != task->tgid);
		count_open_files(count, task);
		if (owns_memory(task))
			count_memory(count, task, settings.page_size);
	} else if (is_zombie(task)) {
		struct headcount *count = headcount_of(owner_of_parent(task));

		if (count)
			count->zombies++;
	}
}

SEC("iter/task")
int take_census(struct bpf_iter__task *context)
{
	struct task_struct *task = context->task;

	if (task)
		visit(context, task);
	return 0;
}

#if CASTS
/* From Linux 6.7. */
struct bpf_iter_task {
	u64 opaque[3];
};
/*
 * The verifier of Linux 6.12 spends its million instructions on the loop below, which takes seconds, and refuses it.
 * This field marks the later verifier that is known to accept it.
 */
struct bpf_liveness {
	struct arg_track *callee_args;
} __attribute__((preserve_access_index));
enum { ALL_THREADS = 1 };
#define IF_PRESENT __attribute__((section(".ksyms"), weak))
extern int bpf_iter_task_new(struct bpf_iter_task *walk, struct task_struct *only, u32 flags) IF_PRESENT;
extern struct task_struct *bpf_iter_task_next(struct bpf_iter_task *walk) IF_PRESENT;
extern void bpf_iter_task_destroy(struct bpf_iter_task *walk) IF_PRESENT;
#endif

/*
 * The same walk in one call, along the kernel's own lists. It spares each thread the search for its PID and
 * a reference, which cost as much as the visit. It writes one byte first, or nothing where it cannot run.
 */
SEC("iter/task")
int take_census_at_once(struct bpf_iter__task *context)
{
#if CASTS
	struct bpf_iter_task walk;
	struct task_struct *task;
	bool begun = true;

	if (context->task || !FIELD_EXISTS(struct bpf_liveness, callee_args))
		return 0;
	bpf_seq_write(context->meta->seq, &begun, sizeof(begun));
	bpf_iter_task_new(&walk, NULL, ALL_THREADS);
	while ((task = bpf_iter_task_next(&walk)))
		visit(context, task);
	bpf_iter_task_destroy(&walk);
#endif
	return 0;
}

struct address_space_size {
	u64 anon, shared;
	u32 owner, pid;
};
SHARED(address_space_size);

SEC("iter/task")
int list_address_spaces(struct bpf_iter__task *context)
{
	struct task_struct *task = context->task;

	if (!task || !stands_for_process(task) || !owns_memory(task))
		return 0;
	struct address_space_size size = {
		.anon = PAGES(task->mm, MM_ANONPAGES) * settings.page_size,
		.shared = PAGES(task->mm, MM_SHMEMPAGES) * settings.page_size,
		.owner = usage_owner_of(task),
		.pid = task->pid,
	};
	bpf_seq_write(context->meta->seq, &size, sizeof(size));
	return 0;
}

SEC("tp_btf/sched_process_exit")
int charge_at_exit(u64 *context)
{
	charge((void *)context[0]);
	return 0;
}

/* Adds the teardown. This runs in an interrupt, where task storage may be busy, so it cannot serve alone. */
SEC("tp_btf/sched_process_free")
int charge_at_free(u64 *context)
{
	struct task_struct *task = (void *)context[0];
	struct charged *charged = bpf_task_storage_get(&charges, task, NULL, 0);

	if (charged && charged->owner)
		charge_difference(task, charged);
	return 0;
}
