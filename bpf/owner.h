/* Who owns a task. The maps here are made once, by owners.bpf.c, and shared with every other probe. */
#pragma once
#include "kernel.h"

/*
 * An owner id is a serial number above three bits of role. The role is what the kernel took the process
 * for; Python names the id afterwards and has the last word. Serial 0 is a role with no name.
 */
enum role { HOST, AGENT, EXECUTOR, TASK, LOGMON, DOCKER_LOGGER, RUNTIME, CONSUL };
#define ROLE_BITS 3
#define ROLE_OF(owner) ((owner) & ((1 << ROLE_BITS) - 1))
/* An executor and its task share a serial number. */
#define WITH_ROLE(owner, role) ((owner) >> ROLE_BITS << ROLE_BITS | (role))
#define KERNEL_THREADS (1 << ROLE_BITS)
#define OTHER_HOST_PROCESSES (2 << ROLE_BITS)
#define FIRST_SERIAL 3
/* Python mints the ids above these. */
#define SERIALS ((1 << 28) - FIRST_SERIAL)

enum {
	FORKED_BY_EXECUTOR = 1, /* and has not called exec yet */
	MAIN = 2, /* the process that an executor launched as its task */
	BESIDE = 4, /* a script check or another command that was run in a task, or its descendant */
};
struct identity {
	u32 owner; /* 0 for a host process */
	u32 flags;
};
TASK_STORAGE(identities, struct identity);

HASH(host_names, struct word, u32, 512);
/* The CPU time of the threads that have ended under each command name that has no id yet. */
MAP(brief_names, MAP_LRU_HASH, struct word, u64, 1024, 0);
/* When allocscope started, on the monotonic clock. */
MAP(start_time, MAP_ARRAY, u32, u64, 1, 0);

COUNTER(serials);
/* A counter named lost_X is served as dropped_total{table="X"}. */
COUNTER(lost_host_names);

INLINE u32 mint(enum role role)
{
	return (FIRST_SERIAL + increment(&serials) % SERIALS) << ROLE_BITS | role;
}

/* The id that a table gives to a name, minted on first sight; 0 if the table is full. */
INLINE u32 intern(void *table, const void *name, enum role role, void *lost)
{
	u32 *known = bpf_map_lookup_elem(table, name);

	if (!known) {
		u32 owner = mint(role);

		bpf_map_update_elem(table, name, &owner, UPDATE_NOEXIST);
		known = bpf_map_lookup_elem(table, name);
	}
	if (known)
		return *known;
	increment(lost);
	return 0;
}

INLINE void read_command(struct word *command, struct task_struct *task)
{
	const volatile u64 *words = (void *)task->group_leader->comm;

	/* The kernel pads the name with zeros; where an old one does not, two ids get the same name. */
	((u64 *)command)[0] = words[0];
	((u64 *)command)[1] = words[1];
}

/* If another CPU gives the task a storage at the same moment, one of the two fails, and succeeds the next time. */
INLINE void *storage_of(void *map, struct task_struct *task, void *initial)
{
	return bpf_task_storage_get(map, task, initial, STORAGE_CREATE) ?:
		       bpf_task_storage_get(map, task, initial, STORAGE_CREATE);
}

/* What a new thread or process takes from the one that made it. */
INLINE struct identity inherited(struct identity from, bool is_thread, bool is_sibling)
{
	if (ROLE_OF(from.owner) == EXECUTOR && !is_thread)
		return (struct identity){ WITH_ROLE(from.owner, TASK), FORKED_BY_EXECUTOR };
	return (struct identity){ from.owner, from.flags & (is_sibling ? BESIDE | MAIN : BESIDE) };
}

/*
 * A fork can leave its child without storage: the kernel may have no memory at hand, or skip the probe. A walk
 * can also meet a child before that probe has run. Such a child inherits here, the first time that it matters.
 * The verifier must trust `task`, as it does the current one, a tracepoint's and that of a walk over tasks.
 */
INLINE struct identity whole_identity_of(struct task_struct *task)
{
	struct identity *stored = bpf_task_storage_get(&identities, task, NULL, 0);

	if (stored)
		return *stored;
	bool is_thread = task->pid != task->tgid;
	struct task_struct *leader = task->group_leader, *parent = task->real_parent->group_leader;
	OPAQUE(leader);
	OPAQUE(parent);
	stored = bpf_task_storage_get(&identities, is_thread ? leader : parent, NULL, 0);
	/* A runtime is also the parent of containers that are not Nomad's. */
	if (!stored || !stored->owner || ROLE_OF(stored->owner) == RUNTIME)
		return (struct identity){};
	struct identity identity = inherited(*stored, is_thread, is_thread);
	bpf_task_storage_get(&identities, task, &identity, STORAGE_CREATE);
	return identity;
}

/* The owner that a task inherited or was given; 0 for a host process. */
INLINE u32 identity_of(struct task_struct *task)
{
	struct task_struct *current = bpf_get_current_task_btf();
	bool is_current = task == current;

	OPAQUE(current);
	if (is_current)
		return whole_identity_of(current).owner;
	struct identity *stored = bpf_task_storage_get(&identities, task, NULL, 0);
	return stored ? stored->owner : 0;
}

INLINE bool is_beside_task(struct task_struct *task)
{
	return whole_identity_of(task).flags & BESIDE;
}

INLINE u32 host_owner_of(struct task_struct *task)
{
	struct word command;

	if (task->flags & PF_KTHREAD)
		return KERNEL_THREADS;
	read_command(&command, task);
	return intern(&host_names, &command, HOST, &lost_host_names) ?: OTHER_HOST_PROCESSES;
}

INLINE u32 owner_of(struct task_struct *task)
{
	return identity_of(task) ?: host_owner_of(task);
}

#define LASTING_NANOSECONDS (10 * 1000000000ULL)
#define NOTABLE_CPU_NANOSECONDS (50 * 1000000ULL)
/* About what an ending thread has used since the scheduler last looked, which for a brief one is all. */
#define UNACCOUNTED_NANOSECONDS 250000
#define IS_EXITING(task) ((task)->flags & 0x4 /* PF_EXITING */)

INLINE bool deserves_name(struct task_struct *task, struct word *command)
{
	u32 only = 0;
	u64 start = task->group_leader->start_time, *ours = bpf_map_lookup_elem(&start_time, &only);

	if (!ours || start < *ours || bpf_ktime_get_ns() - start >= LASTING_NANOSECONDS)
		return true;
	u64 *earlier = bpf_map_lookup_elem(&brief_names, command);
	u64 used = task->se.sum_exec_runtime + (earlier ? *earlier : 0);
	if (IS_EXITING(task)) {
		used += UNACCOUNTED_NANOSECONDS;
		bpf_map_update_elem(&brief_names, command, &used, UPDATE_ANY);
	}
	return used >= NOTABLE_CPU_NANOSECONDS;
}

/* For CPU and memory, which every process uses. A command name that comes and goes counts as "other". */
INLINE u32 usage_owner_of(struct task_struct *task)
{
	struct word command;
	u32 owner = whole_identity_of(task).owner, *named;

	if (owner)
		return owner;
	read_command(&command, task);
	if (task->flags & PF_KTHREAD)
		return KERNEL_THREADS;
	if ((named = bpf_map_lookup_elem(&host_names, &command)))
		return *named;
	return deserves_name(task, &command) ? host_owner_of(task) : OTHER_HOST_PROCESSES;
}
