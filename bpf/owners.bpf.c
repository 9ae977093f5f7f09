/*
 * Gives every task an owner: inherited at fork, minted at the exec of something that looks like Nomad or a
 * container. Whatever descends from a task keeps that task's id, whatever it claims to be.
 */
#include "census.h"
#include "task_cgroups.h"

/* Tells Python of a new id, for it to name. */
struct announcement {
	u32 owner, parent, pid, uid;
	struct word command;
	char text[4096 + 512]; /* for a task its struct named_cgroup, else argv from its second word on */
};
#define ANNOUNCEMENT_HEADER __builtin_offsetof(struct announcement, text)
RINGBUF(announcements, 256 * 1024);
COUNTER(lost_births); /* the released name for announcements that did not fit */
COUNTER(lost_identities);
COUNTER(lost_containers);
COUNTER(lost_launches);
MAP(scratch, MAP_PERCPU_ARRAY, u32, struct announcement, 1, 0);

/* By the key of its cgroup. Python sets the owner to 0 for a container that Nomad did not start. */
HASH(containers, u64, u32, 8192);

/* What an executor or a container runtime has started for a task, by the task's id. */
struct launches {
	u64 execs; /* commands beside the main process */
	u64 executors_cgroup, mains_cgroup; /* where each began; see confinement_of */
	u32 main_pid, unused; /* 0 until the executor launches it */
};
HASH(launches, u32, struct launches, 16384);

INLINE void set_identity(struct task_struct *task, struct identity identity)
{
	struct identity *stored = storage_of(&identities, task, &identity);

	if (stored)
		*stored = identity;
	else
		increment(&lost_identities);
}

SEC("tp_btf/sched_process_fork")
int inherit(u64 *context)
{
	struct task_struct *parent = (void *)context[0], *child = (void *)context[1];
	struct identity identity = whole_identity_of(parent);
	bool is_thread = child->pid != child->tgid;

	/* libcontainer hands a launch on to siblings. */
	if (identity.owner)
		set_identity(child, inherited(identity, is_thread, child->real_parent == parent->real_parent));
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

/* An executor starts its task and script checks in process groups of their own, but not the tools that it uses. */
INLINE bool is_executors_tool(struct task_struct *task)
{
	struct word command, subcommand;

	read_command(&command, task);
	read_subcommand(&subcommand, task);
	return ((EQUALS(command.text, "pgrep") && EQUALS(subcommand.text, "-P")) ||
		(EQUALS(command.text, "getconf") && EQUALS(subcommand.text, "CLK_TCK"))) &&
	       READ(task->signal->pids[PIDTYPE_PGID]) == READ(task->real_parent->signal->pids[PIDTYPE_PGID]);
}

INLINE struct launches *launches_of(u32 task_id)
{
	struct launches none = {}, *launched;

	bpf_map_update_elem(&launches, &task_id, &none, UPDATE_NOEXIST);
	if (!(launched = bpf_map_lookup_elem(&launches, &task_id)))
		increment(&lost_launches);
	return launched;
}

INLINE void launch_beside(struct task_struct *task, u32 task_id)
{
	struct launches *launched = launches_of(task_id);

	if (launched)
		__sync_fetch_and_add(&launched->execs, 1);
	set_identity(task, (struct identity){ task_id, BESIDE });
}

/* An executor launches one main process, before anything else. */
INLINE void follow_launch(struct task_struct *task, struct identity identity)
{
	struct launches *launched = bpf_map_lookup_elem(&launches, &identity.owner);

	if (identity.flags & FORKED_BY_EXECUTOR) {
		if (is_executors_tool(task))
			return set_identity(task, (struct identity){ WITH_ROLE(identity.owner, EXECUTOR), 0 });
		if (launched && launched->main_pid)
			return launch_beside(task, identity.owner);
		set_identity(task, (struct identity){ identity.owner, MAIN });
	}
	if (launched && launched->main_pid != (u32)task->tgid) {
		launched->main_pid = task->tgid;
		launched->mains_cgroup = confinement_of(task);
	}
}

/* Mints an id, gives it to the task and tells Python. Returns 0 if Python could not be told. */
INLINE u32 announce(struct announcement *news, u64 text_size, struct task_struct *task, enum role role, u32 parent)
{
	news->owner = mint(role);
	news->parent = parent;
	news->pid = task->tgid;
	news->uid = task->cred->euid.val;
	read_command(&news->command, task);
	set_identity(task, (struct identity){ news->owner, 0 });
	OPAQUE(text_size);
	if (text_size <= sizeof(news->text) && !bpf_ringbuf_output(&announcements, news, ANNOUNCEMENT_HEADER + text_size, 0))
		return news->owner;
	increment(&lost_births);
	return 0;
}

/* In a container that is not Nomad's a process is the host's, and may yet turn out to be Nomad or Consul. */
INLINE void disown(struct task_struct *task, u32 *owner)
{
	*owner = 0;
	set_identity(task, (struct identity){});
}

/* Returns whether the process has become a task's. */
INLINE bool enter_cgroup(struct announcement *news, struct task_struct *task, u32 *owner)
{
	struct named_cgroup *named = (void *)news->text;
	bool by_runtime = ROLE_OF(*owner) == RUNTIME;

	/* `runc init` may be in the cgroup already when it execs, but is not yet in the container's namespaces. */
	if (by_runtime && READ(READ(task->nsproxy)->mnt_ns) == READ(READ(task->real_parent->nsproxy)->mnt_ns))
		return false;
	if (!find_cgroup(named, task, by_runtime ? CONTAINER_CGROUP | TASK_CGROUP : TASK_CGROUP)) {
		if (by_runtime && confinement_of(task) != confinement_of(task->real_parent))
			disown(task, owner);
		return false;
	}
	/* A runtime makes a new cgroup for each start of a container. A driver without one reuses the task's. */
	u32 *known = by_runtime ? bpf_map_lookup_elem(&containers, &named->key) : NULL;
	if (known) {
		u32 task_id = *known;

		if (task_id)
			launch_beside(task, task_id);
		else
			disown(task, owner);
		return task_id;
	}
	u32 minted = announce(news, sizeof(*named), task, TASK, *owner);
	/* Python may have been quicker, and have marked it as not Nomad's. */
	if (minted && by_runtime && bpf_map_update_elem(&containers, &named->key, &minted, UPDATE_NOEXIST) &&
	    !bpf_map_lookup_elem(&containers, &named->key))
		increment(&lost_containers);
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
	/* Podman also runs conmon only to ask for its version. */
	if (EQUALS(command->text, "conmon") && EQUALS(subcommand->text, "--api-version"))
		return RUNTIME;
	bool daemon = !owner && (EQUALS(command->text, "dockerd") || EQUALS(command->text, "containerd") ||
				 EQUALS(command->text, "podman"));
	if ((daemon || EQUALS(command->text, "containerd-shim")) && !task->cred->euid.val)
		return RUNTIME;
	return HOST;
}

SEC("tp_btf/sched_process_exec")
int classify(u64 *context)
{
	struct task_struct *task = (void *)context[0];
	struct identity identity = whole_identity_of(task);
	u32 owner = identity.owner, only = 0;
	struct word command, subcommand;

	if (ROLE_OF(owner) == TASK) {
		if (identity.flags & (FORKED_BY_EXECUTOR | MAIN))
			follow_launch(task, identity);
		return 0;
	}
	struct announcement *news = bpf_map_lookup_elem(&scratch, &only);
	if (!news)
		return 0;
	bool moved = (!owner || ROLE_OF(owner) == AGENT) && task->cgroups != task->real_parent->cgroups;
	if ((moved || ROLE_OF(owner) == RUNTIME) && enter_cgroup(news, task, &owner))
		return 0;

	read_command(&command, task);
	u64 arguments = read_subcommand(&subcommand, task);
	enum role role = claimed_role(task, owner, &command, &subcommand);
	if (role == HOST)
		return 0;
	/* Only these programs' arguments name an allocation or a container; an agent's may hold secrets. */
	u64 size = 0;
	if (role == EXECUTOR ||
	    (role == RUNTIME && (EQUALS(command.text, "containerd-shim") || EQUALS(command.text, "conmon"))))
		size = task->mm->arg_end - arguments;
	OPAQUE(size);
	if (size > sizeof(news->text))
		size = sizeof(news->text);
	if (bpf_probe_read_user(news->text, size, (void *)arguments))
		size = 0;
	u32 minted = announce(news, size, task, role, owner);
	struct launches *launched = minted && role == EXECUTOR ? launches_of(WITH_ROLE(minted, TASK)) : NULL;
	if (launched)
		launched->executors_cgroup = confinement_of(task);
	return 0;
}

/* Processes older than allocscope are listed, named in Python, and then given their ids. */
struct listing {
	u64 start;
	u32 pid, parent_pid, uid, owner;
	struct word command;
	u64 cgroup;
	u32 flags, unused;
};
SHARED(listing);
struct adoption_key {
	u64 start, pid;
};
HASH(adoptions, struct adoption_key, struct identity, 4096);

SEC("iter/task")
int list_processes(struct bpf_iter__task *context)
{
	struct task_struct *task = context->task;

	if (!task || !stands_for_process(task))
		return 0;
	struct identity *stored = bpf_task_storage_get(&identities, task, NULL, 0);
	struct listing listing = {
		.start = task->group_leader->start_time,
		.pid = task->tgid,
		.parent_pid = task->real_parent->tgid,
		.uid = task->cred->euid.val,
		.owner = stored ? stored->owner : 0,
		.cgroup = confinement_of(task),
		.flags = stored ? stored->flags : 0,
	};
	read_command(&listing.command, task);
	bpf_seq_write(context->meta->seq, &listing, sizeof(listing));
	return 0;
}

struct membership {
	u32 pid, kinds;
};
SHARED(membership);
SHARED(named_cgroup);

/* Writes a membership and a named_cgroup for each way in which enter_cgroup could place a process. */
SEC("iter/task")
int list_cgroups(struct bpf_iter__task *context)
{
	struct task_struct *task = context->task;
	struct {
		struct membership member;
		struct named_cgroup named;
	} record = {};

	if (!task || !stands_for_process(task))
		return 0;
	record.member = (struct membership){ task->tgid, CONTAINER_CGROUP | TASK_CGROUP };
	if (!find_cgroup(&record.named, task, CONTAINER_CGROUP | TASK_CGROUP))
		return 0;
	bpf_seq_write(context->meta->seq, &record, sizeof(record));
	record.member.kinds = TASK_CGROUP;
	if (find_cgroup(&record.named, task, TASK_CGROUP))
		bpf_seq_write(context->meta->seq, &record, sizeof(record));
	return 0;
}

SEC("iter/task")
int adopt(struct bpf_iter__task *context)
{
	struct task_struct *task = context->task;

	if (!task)
		return 0;
	struct adoption_key key = { task->group_leader->start_time, task->tgid };
	struct identity *identity = bpf_map_lookup_elem(&adoptions, &key);
	if (identity)
		set_identity(task, *identity);
	return 0;
}

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct sock___peer {
	struct cred *sk_peer_cred;
};
struct unix_sock___peer {
	struct unix_address *addr;
};
struct bpf_iter__task_file___output {
	struct bpf_iter_meta *meta;
	struct task_struct *task;
	struct file *file;
};
#pragma clang attribute pop
enum { FAMILY_UNIX = 1 };

struct driver_connection {
	u32 uid, server_uid;
};
SHARED(driver_connection);

/* The Unix sockets that Nomad's drivers have connected to, which tell whose Podman they use. */
SEC("iter/task_file")
int list_driver_connections(struct bpf_iter__task_file___output *context)
{
	struct task_struct *task = context->task;
	struct file *file = context->file;
	struct word command;

	if (!task || !file || !FIELD_EXISTS(struct unix_sock___peer, addr))
		return 0;
	read_command(&command, task);
	struct socket *socket = bpf_sock_from_file(file);
	if (!socket || (!STARTS_WITH(command.text, "nomad-driver") && ROLE_OF(identity_of(task)) != AGENT))
		return 0;
	struct sock *ours = READ(socket->sk);
	/* An accepted socket has its listener's address, and anyone may be at its other end. */
	if (READ(ours->__sk_common.skc_family) != FAMILY_UNIX || READ(((struct unix_sock___peer *)ours)->addr))
		return 0;
	struct driver_connection connection = { task->cred->euid.val,
						READ(READ(((struct sock___peer *)ours)->sk_peer_cred)->euid.val) };
	bpf_seq_write(context->meta->seq, &connection, sizeof(connection));
	return 0;
}

/* Used only while the usage probe, whose walk takes the census too, is off. */
SEC("iter/task")
int take_census(struct bpf_iter__task *context)
{
	struct task_struct *task = context->task;

	if (task && stands_for_process(task))
		count_process(task, usage_owner_of(task));
	return 0;
}
