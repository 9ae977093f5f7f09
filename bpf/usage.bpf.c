/* CPU, disk and OOM kills. Each thread remembers what has been charged; a walk and its end add the rest. */
enum { CPU, WAIT, DISK_READ, DISK_WRITTEN, OOM_KILLS };
#define COLUMNS 5
#define MAX_ROWS 16384
#include "census.h"
#include "counts.h"

struct settings {
	u64 start; /* of allocscope, on the monotonic clock */
};
SETTINGS(struct settings settings);

struct charged {
	struct row usage;
	u32 owner; /* a host process's name cannot be read any more when it is freed */
};
TASK_STORAGE(charges, struct charged);

#define SIGKILL 9

INLINE void read_usage(struct row *usage, struct task_struct *task)
{
	*usage = (struct row){ .column[CPU] = task->se.sum_exec_runtime };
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

INLINE void charge(struct task_struct *task, bool may_be_asleep)
{
	struct charged *charged = bpf_task_storage_get(&charges, task, NULL, 0);

	if (!charged) {
		struct charged first = {};

		if (task->start_time < settings.start)
			read_usage(&first.usage, task);
		charged = bpf_task_storage_get(&charges, task, &first, STORAGE_CREATE);
		if (!charged) {
			increment(&lost_rows);
			return;
		}
	} else if (may_be_asleep && charged->usage.column[CPU] == task->se.sum_exec_runtime) {
		/* Most threads have slept since the last walk. */
		return;
	}
	charged->owner = owner_of(task);
	charge_difference(task, charged);
}

SEC("iter/task")
int take_census(struct bpf_iter__task *context)
{
	struct task_struct *task = context->task;

	if (!task)
		return 0;
	charge(task, true);
	if (stands_for_process(task))
		count_process(task, owner_of(task));
	return 0;
}

SEC("tp_btf/sched_process_exit")
int charge_at_exit(u64 *context)
{
	charge((void *)context[0], false);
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
