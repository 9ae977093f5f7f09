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

struct identity {
	u32 owner; /* 0 for a host process */
	u32 forked_by_executor; /* and has not called exec yet */
};
TASK_STORAGE(identities, struct identity);

HASH(host_names, struct word, u32, 512);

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

/* The owner that a task inherited or was given; 0 for a host process. */
INLINE u32 identity_of(struct task_struct *task)
{
	struct identity *identity = bpf_task_storage_get(&identities, task, NULL, 0);

	return identity ? identity->owner : 0;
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
