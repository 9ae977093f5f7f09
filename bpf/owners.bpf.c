/*
 * Gives every task an owner: inherited at fork, minted at the exec of something that looks like Nomad or a
 * container. Whatever descends from a task keeps that task's id, whatever it claims to be.
 */
#include "census.h"
#include "syscall.h"

/* Asks Python for an id's name. The layout is read by attribution/births.py. */
enum birth_kind { BORN_BY_EXEC, BORN_IN_CONTAINER };
struct birth {
	u32 kind, owner, parent, pid, uid, unused;
	struct word command;
	char text[4096 + 512];
};
#define BIRTH_HEADER __builtin_offsetof(struct birth, text)
RINGBUF(births, 256 * 1024);
COUNTER(lost_births);
COUNTER(lost_identities);
COUNTER(lost_containers);
MAP(scratch, MAP_PERCPU_ARRAY, u32, struct birth, 1, 0);

struct container_id {
	char hex[64];
};
/* Python sets the owner to 0 for a container that Nomad did not start. */
HASH(containers, struct container_id, u32, 8192);

INLINE struct birth *begin_birth(struct task_struct *task, enum birth_kind kind, u32 owner, u32 parent)
{
	u32 only = 0;
	struct birth *birth = bpf_map_lookup_elem(&scratch, &only);

	if (birth) {
		birth->kind = kind;
		birth->owner = owner;
		birth->parent = parent;
		birth->pid = task->tgid;
		birth->uid = task->cred->euid.val;
		read_command(&birth->command, task);
	}
	return birth;
}

INLINE void announce(struct birth *birth, u64 text_size)
{
	OPAQUE(text_size);
	if (text_size > sizeof(birth->text) || bpf_ringbuf_output(&births, birth, BIRTH_HEADER + text_size, 0))
		increment(&lost_births);
}

INLINE void set_identity(struct task_struct *task, u32 owner, bool forked_by_executor)
{
	struct identity *identity = bpf_task_storage_get(&identities, task, NULL, STORAGE_CREATE);

	if (identity)
		*identity = (struct identity){ owner, forked_by_executor };
	else
		increment(&lost_identities);
}

SEC("tp_btf/sched_process_fork")
int inherit(u64 *context)
{
	struct task_struct *child = (void *)context[1];
	u32 owner = identity_of((void *)context[0]);

	if (!owner)
		return 0;
	bool launched = ROLE_OF(owner) == EXECUTOR && child->pid == child->tgid;
	set_identity(child, launched ? WITH_ROLE(owner, TASK) : owner, launched);
	return 0;
}

/* Reads argv[1] and returns its address. The kernel has just written argv, so its pages are present. */
INLINE u64 read_subcommand(struct word *subcommand, struct task_struct *task)
{
	char program[256];
	u64 address = task->mm->arg_start;

	*subcommand = (struct word){};
	address += bpf_probe_read_user_str(program, sizeof(program), (void *)address);
	if (address < task->mm->arg_end)
		bpf_probe_read_user_str(subcommand, sizeof(*subcommand), (void *)address);
	return address;
}

/* An executor starts its task and script checks in process groups of their own, but not its pgrep. */
INLINE bool is_executors_pgrep(struct task_struct *task)
{
	struct word word;

	read_command(&word, task);
	if (!EQUALS(word.text, "pgrep"))
		return false;
	read_subcommand(&word, task);
	return EQUALS(word.text, "-P") &&
	       READ(task->signal->pids[PIDTYPE_PGID]) == READ(task->real_parent->signal->pids[PIDTYPE_PGID]);
}

/* Docker names a container's cgroup docker-<id>.scope under systemd, and <id> under cgroupfs. */
INLINE const char *container_id_in_name(struct cgroup *group)
{
	char name[80] __attribute__((aligned(8))) = {};
	const char *source = READ(READ(group->kn)->name);
	long size = bpf_probe_read_kernel_str(name, sizeof(name), source);

	if (size == sizeof("docker-.scope") + sizeof(struct container_id) && STARTS_WITH(name, "docker-"))
		return source + sizeof("docker-") - 1;
	return size == sizeof(struct container_id) + 1 ? source : NULL;
}

#define MAX_CGROUP_DEPTH 8

/* A container may make cgroups of its own, with any name, and `docker exec` joins them: the outermost counts. */
INLINE bool read_container_id(struct container_id *id, struct cgroup *group)
{
	const char *source = NULL;

#pragma nounroll
	for (int depth = 0; depth < MAX_CGROUP_DEPTH && group; depth++) {
		source = container_id_in_name(group) ?: source;
		group = READ(READ(group->self.parent)->cgroup);
	}
	return source && !bpf_probe_read_kernel(id, sizeof(*id), source);
}

INLINE bool enter_container(struct task_struct *task, u32 runtime)
{
	struct container_id id __attribute__((aligned(8)));
	struct css_set *groups = READ(task->cgroups);
	struct cgroup_subsys_state **controllers = (void *)groups + FIELD_OFFSET(struct css_set, subsys);
	struct cgroup_subsys_state *memory = READ(controllers[ENUM_VALUE(enum cgroup_subsys_id, memory_cgrp_id)]);

	if (!read_container_id(&id, READ(groups->dfl_cgrp)) && !read_container_id(&id, READ(memory->cgroup)))
		return false;
	/* `runc init` may be in the cgroup already when it execs, but is not yet in the container's namespaces. */
	if (READ(READ(task->nsproxy)->mnt_ns) == READ(READ(task->real_parent->nsproxy)->mnt_ns))
		return false;
	u32 *known = bpf_map_lookup_elem(&containers, &id);
	if (known) {
		set_identity(task, *known, false);
		return true;
	}
	u32 owner = mint(TASK);
	struct birth *birth = begin_birth(task, BORN_IN_CONTAINER, owner, runtime);
	if (bpf_map_update_elem(&containers, &id, &owner, UPDATE_ANY))
		increment(&lost_containers);
	set_identity(task, owner, false);
	if (birth) {
		*(struct container_id *)birth->text = id;
		announce(birth, sizeof(id));
	}
	return true;
}

INLINE enum role claimed_role(struct task_struct *task, u32 owner, struct word *command, struct word *subcommand)
{
	if (EQUALS(subcommand->text, "agent"))
		return AGENT;
	if (EQUALS(subcommand->text, "executor"))
		return EXECUTOR;
	if (EQUALS(subcommand->text, "logmon"))
		return LOGMON;
	if (EQUALS(subcommand->text, "docker_logger"))
		return DOCKER_LOGGER;
	bool daemon = !owner && (EQUALS(command->text, "dockerd") || EQUALS(command->text, "containerd"));
	if ((daemon || EQUALS(command->text, "containerd-shim")) && !task->cred->euid.val)
		return RUNTIME;
	return HOST;
}

SEC("tp_btf/sched_process_exec")
int classify(u64 *context)
{
	struct task_struct *task = (void *)context[0];
	struct identity *identity = bpf_task_storage_get(&identities, task, NULL, 0);
	u32 owner = identity ? identity->owner : 0;
	struct word command, subcommand;

	if (identity && identity->forked_by_executor)
		*identity = (struct identity){ is_executors_pgrep(task) ? WITH_ROLE(owner, EXECUTOR) : owner, false };
	if (ROLE_OF(owner) == TASK || (ROLE_OF(owner) == RUNTIME && enter_container(task, owner)))
		return 0;

	read_command(&command, task);
	u64 arguments = read_subcommand(&subcommand, task);
	enum role role = claimed_role(task, owner, &command, &subcommand);
	if (role == HOST)
		return 0;
	u32 minted = mint(role);
	struct birth *birth = begin_birth(task, BORN_BY_EXEC, minted, owner);
	set_identity(task, minted, false);
	if (!birth)
		return 0;
	/* Only an executor's and a shim's arguments name an allocation; an agent's may hold secrets. */
	u64 size = 0;
	if (role == EXECUTOR || (role == RUNTIME && EQUALS(command.text, "containerd-shim")))
		size = task->mm->arg_end - arguments;
	OPAQUE(size);
	if (size > sizeof(birth->text) || bpf_probe_read_user(birth->text, size, (void *)arguments))
		size = 0;
	announce(birth, size);
	return 0;
}

/* Processes older than allocscope are listed, named in Python, and then given their ids. */
struct listing {
	u64 start;
	u32 pid, parent_pid, uid, owner;
	struct word command;
};
SHARED(listing);
struct adoption_key {
	u64 start, pid;
};
HASH(adoptions, struct adoption_key, u32, 4096);

SEC("iter/task")
int list_processes(struct bpf_iter__task *context)
{
	struct task_struct *task = context->task;

	if (!task || !stands_for_process(task))
		return 0;
	struct listing listing = {
		.start = task->group_leader->start_time,
		.pid = task->tgid,
		.parent_pid = task->real_parent->tgid,
		.uid = task->cred->euid.val,
		.owner = identity_of(task),
	};
	read_command(&listing.command, task);
	bpf_seq_write(context->meta->seq, &listing, sizeof(listing));
	return 0;
}

SEC("iter/task")
int adopt(struct bpf_iter__task *context)
{
	struct task_struct *task = context->task;

	if (!task)
		return 0;
	struct adoption_key key = { task->group_leader->start_time, task->tgid };
	u32 *owner = bpf_map_lookup_elem(&adoptions, &key);
	if (owner)
		set_identity(task, *owner, false);
	return 0;
}

/* Used only while the usage probe, whose walk takes the census too, is off. */
SEC("iter/task")
int take_census(struct bpf_iter__task *context)
{
	struct task_struct *task = context->task;

	if (task && stands_for_process(task))
		count_process(task, owner_of(task));
	return 0;
}
