/*
 * The counters of each task's own cgroups, read from the kernel's structures at a fortieth of the cost of their files.
 * A watch holds addresses and no reference. Each reading checks the cgroup's id, which is never given out twice.
 */
#include "census.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct kernfs_node___id {
	u64 id;
};
struct cgroup___populated {
	int nr_populated_csets, nr_populated_domain_children, nr_populated_threaded_children;
};
/* Where newer kernels keep those counts. */
struct cgroup_subsys_state___populated {
	int nr_populated_csets, nr_populated_children;
};
struct page_counter {
	atomic_long_t usage;
	unsigned long watermark, max;
	struct page_counter *parent;
};
struct mem_cgroup {
	struct page_counter memory;
	atomic_long_t memory_events[3];
};
struct cfs_bandwidth {
	u64 quota;
	int nr_periods, nr_throttled;
	u64 throttled_time;
};
struct task_group {
	struct cfs_bandwidth cfs_bandwidth;
};
struct psi_group {
	u64 total[6];
};
struct cgroup___psi {
	struct psi_group *psi;
};
/* Before Linux 6.1. */
struct cgroup___embedded_psi {
	struct psi_group psi;
};
#pragma clang attribute pop

enum cgroup_subsys_id___cpu { cpu_cgrp_id };
enum { MEMCG_MAX = 2 };
#define ENUM_EXISTS(type, name) __builtin_preserve_enum_value(*(type *)name, 0)
#define MAX_DEPTH 12
#define NO_QUOTA (~0ULL)

/* A task's process, with the address of its cgroup in each of three hierarchies. */
struct member {
	u64 start, memory, cpu, unified;
	u32 owner, pid;
};
SHARED(member);

struct watch {
	/* From Python: a member's addresses, and the ids of the task's own cgroups at or above them; else 0. */
	u64 memory, cpu, unified;
	u64 memory_id, cpu_id, unified_id;
	/* From here. Memory is in pages. */
	u64 own_memory, populated;
	u64 usage, watermark, limit_hits, limit;
	u64 has_quota, periods, throttled_periods, throttled_time;
	u64 io_some, io_full, memory_some, memory_full, cpu_some, cpu_full;
};
HASH(watches, u32, struct watch, 4096);

/* cgroup, mem_cgroup and task_group all begin with a cgroup_subsys_state. */
#define STATE(address) ((struct cgroup_subsys_state *)(address))

INLINE u64 id_of(u64 address)
{
	return READ(((struct kernfs_node___id *)READ(READ(STATE(address)->cgroup)->kn))->id);
}

/* 0 if the cgroup has gone. */
VERIFIED_ALONE u64 climb(u64 address, u64 id)
{
	for (u32 depth = 0; id && address && depth < MAX_DEPTH; depth++) {
		if (id_of(address) == id)
			return address;
		address = (u64)READ(STATE(address)->parent);
	}
	return 0;
}

VERIFIED_ALONE int is_populated(u64 address)
{
	void *cgroup = READ(STATE(address)->cgroup);
	struct cgroup___populated *older = cgroup;
	struct cgroup_subsys_state___populated *newer = cgroup;

	if (FIELD_EXISTS(struct cgroup___populated, nr_populated_csets))
		return READ(older->nr_populated_csets) || READ(older->nr_populated_domain_children) ||
		       READ(older->nr_populated_threaded_children);
	return READ(newer->nr_populated_csets) || READ(newer->nr_populated_children);
}

VERIFIED_ALONE u64 lowest_limit(u64 address)
{
	struct page_counter *counter = (void *)address;
	u64 lowest = -1;

	for (u32 depth = 0; counter && depth < MAX_DEPTH; depth++) {
		u64 limit = READ(counter->max);

		lowest = limit < lowest ? limit : lowest;
		counter = READ(counter->parent);
	}
	return lowest;
}

/* The innermost group with a quota, from a member's up to the task's own; or 0. */
VERIFIED_ALONE u64 find_quota(u64 address, u64 own)
{
	for (u32 depth = 0; depth < MAX_DEPTH; depth++) {
		if (READ(((struct task_group *)address)->cfs_bandwidth.quota) != NO_QUOTA)
			return address;
		if (address == own)
			break;
		address = (u64)READ(STATE(address)->parent);
	}
	return 0;
}

INLINE void read_memory(struct watch *watch)
{
	struct mem_cgroup *group = (void *)climb(watch->memory, watch->memory_id);

	watch->own_memory = (u64)group;
	if (!group || !FIELD_EXISTS(struct mem_cgroup, memory))
		return;
	watch->limit = lowest_limit((u64)&group->memory);
	watch->usage = READ(group->memory.usage.counter);
	watch->watermark = READ(group->memory.watermark);
	watch->limit_hits = READ(group->memory_events[MEMCG_MAX].counter);
	watch->populated = is_populated((u64)group);
}

INLINE void read_throttling(struct watch *watch)
{
	u64 own = climb(watch->cpu, watch->cpu_id);

	watch->has_quota = false;
	if (!own)
		return;
	watch->populated |= is_populated(own);
	if (!FIELD_EXISTS(struct task_group, cfs_bandwidth.quota))
		return;
	struct task_group *group = (void *)find_quota(watch->cpu, own);
	if (!group)
		return;
	watch->has_quota = true;
	watch->periods = (u32)READ(group->cfs_bandwidth.nr_periods);
	watch->throttled_periods = (u32)READ(group->cfs_bandwidth.nr_throttled);
	watch->throttled_time = READ(group->cfs_bandwidth.throttled_time);
}

INLINE void read_pressure(struct watch *watch)
{
	void *cgroup = (void *)climb(watch->unified, watch->unified_id);
	struct psi_group *group = NULL;

	if (!cgroup)
		return;
	watch->populated |= is_populated((u64)cgroup);
	if (FIELD_EXISTS(struct cgroup___psi, psi))
		group = READ(((struct cgroup___psi *)cgroup)->psi);
	else if (FIELD_EXISTS(struct cgroup___embedded_psi, psi))
		group = &((struct cgroup___embedded_psi *)cgroup)->psi;
	if (group)
		bpf_probe_read_kernel(&watch->io_some, 6 * sizeof(u64), &group->total);
}

static long read_watch(void *table, u32 *owner, struct watch *watch, void *unused)
{
	watch->populated = false;
	read_memory(watch);
	read_throttling(watch);
	read_pressure(watch);
	return 0;
}

/* This iterator and the next are only a way to be called. */
SEC("iter/task")
int read_cgroups(struct bpf_iter__task *context)
{
	if (!context->task)
		bpf_for_each_map_elem(&watches, read_watch, NULL, 0);
	return 0;
}

/* A change of less than a 64th waits for the next reading. At the limit, cache may be giving way unseen. */
INLINE bool has_moved(struct watch *watch)
{
	struct mem_cgroup *group = (void *)watch->own_memory;
	u64 usage = READ(group->memory.usage.counter), step = watch->usage / 64;

	if (usage > watch->usage + step || usage + step < watch->usage ||
	    READ(group->memory.watermark) > watch->watermark + step)
		return true;
	return 2 * usage > watch->limit && (u64)READ(group->memory_events[MEMCG_MAX].counter) != watch->limit_hits;
}

static long report_if_moved(void *table, u32 *owner, struct watch *watch, void **output)
{
	if (!FIELD_EXISTS(struct mem_cgroup, memory) || !watch->memory_id || (watch->own_memory && !has_moved(watch)))
		return 0;
	read_watch(table, owner, watch, NULL);
	bpf_seq_write(*output, owner, sizeof(*owner));
	return 0;
}

SEC("iter/task")
int list_moved_memory(struct bpf_iter__task *context)
{
	void *output = context->meta->seq;

	if (!context->task)
		bpf_for_each_map_elem(&watches, report_if_moved, &output, 0);
	return 0;
}

SEC("iter/task")
int list_members(struct bpf_iter__task *context)
{
	struct task_struct *task = context->task;

	if (!task || !stands_for_process(task))
		return 0;
	struct member member = { .owner = identity_of(task), .pid = task->pid, .start = task->group_leader->start_time };
	if (ROLE_OF(member.owner) != TASK)
		return 0;
	struct css_set *groups = task->cgroups;
	member.unified = (u64)groups->dfl_cgrp;
	if (ENUM_EXISTS(enum cgroup_subsys_id, memory_cgrp_id))
		member.memory = (u64)READ(groups->subsys[ENUM_VALUE(enum cgroup_subsys_id, memory_cgrp_id)]);
	if (ENUM_EXISTS(enum cgroup_subsys_id___cpu, cpu_cgrp_id))
		member.cpu = (u64)READ(groups->subsys[ENUM_VALUE(enum cgroup_subsys_id___cpu, cpu_cgrp_id)]);
	bpf_seq_write(context->meta->seq, &member, sizeof(member));
	return 0;
}
