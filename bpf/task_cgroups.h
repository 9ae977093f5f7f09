/* The cgroups whose names may tell of a container or of a Nomad task. runtimes/ has the last word on them. */
#pragma once
#include "kernel.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct kernfs_iattrs___owned {
	kuid_t ia_uid;
};
struct kernfs_node___owned {
	u64 id;
	struct kernfs_iattrs___owned *iattr;
};
#pragma clang attribute pop
enum cgroup_subsys_id___optional { freezer_cgrp_id___optional };

struct named_cgroup {
	u64 key; /* never that of another cgroup, in either hierarchy */
	u32 uid, unused;
	struct word parent;
	char name[256];
};

enum { CONTAINER_CGROUP = 1, TASK_CGROUP = 2 };
#define MAX_CGROUP_DEPTH 8
#define CONTAINER_ID_LENGTH 64
#define ALLOC_ID_LENGTH 36

INLINE struct cgroup *parent_cgroup(struct cgroup *group)
{
	return READ(READ(group->self.parent)->cgroup);
}

INLINE long read_cgroup_name(char *to, u32 size, struct cgroup *group)
{
	return bpf_probe_read_kernel_str(to, size, READ(READ(group->kn)->name));
}

INLINE u64 id_of_cgroup(struct cgroup *group)
{
	return READ(((struct kernfs_node___owned *)READ(group->kn))->id);
}

INLINE struct cgroup *cgroup_of_controller(struct task_struct *task, u32 controller)
{
	struct cgroup_subsys_state **states = (void *)task->cgroups + FIELD_OFFSET(struct css_set, subsys);

	return READ(READ(states[controller])->cgroup);
}

/* The argument is a struct cgroup's address. */
VERIFIED_ALONE int kind_of_cgroup(u64 group)
{
	char name[80] __attribute__((aligned(8))) = {};
	struct word parent = {};
	long length = read_cgroup_name(name, sizeof(name), (void *)group) - 1;

	if (length <= ALLOC_ID_LENGTH + 1)
		return 0;
	read_cgroup_name(parent.text, sizeof(parent), parent_cgroup((void *)group));
	bool in_slice = EQUALS(parent.text, "nomad.slice") || EQUALS(parent.text, "share.slice") ||
			EQUALS(parent.text, "reserve.slice");
	if (EQUALS(parent.text, "nomad") || (in_slice && name[ALLOC_ID_LENGTH] == '.'))
		return TASK_CGROUP;
	if (STARTS_WITH(name, "docker-") || STARTS_WITH(name, "libpod-"))
		length -= sizeof("docker-") - 1;
	return length == CONTAINER_ID_LENGTH || length == CONTAINER_ID_LENGTH + sizeof(".scope") - 1 ? CONTAINER_CGROUP : 0;
}

/* A container may make cgroups of its own, with any name, and `docker exec` joins them: the outermost counts. */
INLINE struct cgroup *outermost_cgroup(struct cgroup *group, u32 kinds)
{
	struct cgroup *found = NULL;

#pragma nounroll
	for (int depth = 0; depth < MAX_CGROUP_DEPTH && group; depth++) {
		if (kind_of_cgroup((u64)group) & kinds)
			found = group;
		group = parent_cgroup(group);
	}
	return found;
}

/* Looks in the unified hierarchy, and then in cgroup v1's for memory. */
INLINE bool find_cgroup(struct named_cgroup *named, struct task_struct *task, u32 kinds)
{
	struct cgroup *unified = outermost_cgroup(READ(task->cgroups->dfl_cgrp), kinds), *group = unified;

	if (!group)
		group = outermost_cgroup(cgroup_of_controller(task, ENUM_VALUE(enum cgroup_subsys_id, memory_cgrp_id)), kinds);
	if (!group)
		return false;
	named->key = id_of_cgroup(group) << 1 | (group == unified);
	/* One that root made has no attributes, and that reads as 0 too. */
	named->uid = READ(READ(((struct kernfs_node___owned *)READ(group->kn))->iattr)->ia_uid.val);
	read_cgroup_name(named->parent.text, sizeof(named->parent), parent_cgroup(group));
	read_cgroup_name(named->name, sizeof(named->name), group);
	return true;
}

/* Stands for the cgroup in which Nomad looks for a task's processes: the unified one, or cgroup v1's freezer. */
INLINE u64 confinement_of(struct task_struct *task)
{
	u64 id = id_of_cgroup(READ(task->cgroups->dfl_cgrp));

	if (__builtin_preserve_enum_value(*(enum cgroup_subsys_id___optional *)freezer_cgrp_id___optional, 0)) {
		u32 freezer = ENUM_VALUE(enum cgroup_subsys_id___optional, freezer_cgrp_id___optional);

		id ^= id_of_cgroup(cgroup_of_controller(task, freezer)) << 32;
	}
	return id;
}
