/*
 * Template renders and artifact downloads, by task. The processes that the agent starts for these get an owner
 * of their own, so that every other probe charges them to the task's allocation too.
 */
enum { RENDERS, DOWNLOADS };
#define COLUMNS 2
#define MAX_ROWS 4096
#include "counts.h"
#include "syncs.h"

#define UUID_SIZE 36
#define PLACE_SIZE 160
/* `place` is the end of a task directory's path, from the allocation's id on. It names no file of the task's. */
struct served_task {
	u32 agent;
	char place[PLACE_SIZE];
};
HASH(served_tasks, struct served_task, u32, MAX_ROWS);

struct text {
	char text[4096];
} __attribute__((aligned(8)));
MAP(arguments, MAP_PERCPU_ARRAY, u32, struct text, 1, 0);

/* What cannot be tied to a task stays the agent's. */
INLINE u32 owner_for(struct served_task *served)
{
	return (served->place[0] ? intern(&served_tasks, served, AGENT, &lost_rows) : 0) ?: served->agent;
}

/* Reads the string at `*address`, moves on to the next one, and returns the length. */
INLINE long next_string(struct text *string, u64 *address)
{
	long size = bpf_probe_read_user_str(string->text, sizeof(*string), (void *)*address);

	*address += size;
	return size - 1;
}

/* The arguments are `-sandbox-path <alloc_dir>/<id> -dest-path <alloc_dir>/<id>/<task>/...`. */
INLINE void find_templates_task(struct served_task *served, struct text *string, u64 address)
{
	next_string(string, &address);
	long directory_size = next_string(string, &address);
	next_string(string, &address);
	u64 place = address + directory_size - UUID_SIZE;
	if (directory_size < UUID_SIZE || next_string(string, &address) <= directory_size)
		return;
	bpf_probe_read_user_str(string->text, PLACE_SIZE, (void *)place);
	for (u32 size = UUID_SIZE + 1; size < PLACE_SIZE && string->text[size]; size++) {
		if (string->text[size] == '/') {
			bpf_probe_read_user(served->place, size, (void *)place);
			return;
		}
	}
}

#define MAX_VARIABLES 64

/* Only `TMPDIR=<alloc_dir>/<id>/<task>/tmp` tells. Other variables may be secret, and stay in the kernel. */
INLINE void find_artifacts_task(struct served_task *served, struct text *string, struct mm_struct *memory)
{
	u64 address = memory->env_start;

#pragma nounroll
	for (int number = 0; number < MAX_VARIABLES && address < memory->env_end; number++) {
		u64 size = next_string(string, &address) + 1;

		if (STARTS_WITH(string->text, "TMPDIR=")) {
			bpf_probe_read_user_str(served->place, PLACE_SIZE, (void *)address - (size < PLACE_SIZE ? size : PLACE_SIZE));
			return;
		}
	}
}

SEC("tp_btf/sched_process_exec")
int follow_child(u64 *context)
{
	struct task_struct *task = (void *)context[0];
	struct identity *identity = bpf_task_storage_get(&identities, task, NULL, 0);
	u32 only = 0;

	if (!identity || ROLE_OF(identity->owner) != AGENT)
		return 0;
	struct text *string = bpf_map_lookup_elem(&arguments, &only);
	if (!string)
		return 0;
	struct served_task served = { .agent = identity->owner };
	u64 address = task->mm->arg_start;
	next_string(string, &address);
	next_string(string, &address);
	if (EQUALS(string->text, "artifact-isolation")) {
		find_artifacts_task(&served, string, task->mm);
		identity->owner = owner_for(&served);
		add(row_of(identity->owner, 0), DOWNLOADS, 1);
	} else if (EQUALS(string->text, "template-render")) {
		next_string(string, &address);
		bool writes = EQUALS(string->text, "write");
		find_templates_task(&served, string, address);
		identity->owner = owner_for(&served);
		add(row_of(identity->owner, 0), RENDERS, writes);
	}
	return 0;
}

/* Go gives a temporary file a number for a name. */
INLINE bool is_temporary(struct dentry *entry)
{
	struct word name = {};

	read_name(name.text, sizeof(name), entry);
	for (u32 at = 0; at < sizeof(name) && name.text[at]; at++)
		if (name.text[at] < '0' || name.text[at] > '9')
			return false;
	return true;
}

INLINE bool is_uuid(struct dentry *entry)
{
	char name[UUID_SIZE + 4] = {};

	return read_name(name, sizeof(name), entry) == UUID_SIZE + 1 && name[8] == '-' && name[23] == '-';
}

#define MAX_DEPTH 24

/*
 * A job chooses the names below its task's directory, so the outermost id counts. But it counts only within
 * one mount, as a disk is often mounted under its UUID. A task's secrets/ is a mount of its own.
 */
INLINE void find_files_task(struct served_task *served, struct file *file)
{
	struct dentry *entry = READ(file->f_path.dentry), *task_directory = NULL;
	struct mount *mount = (void *)READ(file->f_path.mnt) - FIELD_OFFSET(struct mount, mnt);

#pragma nounroll
	for (int depth = 0; depth < MAX_DEPTH; depth++) {
		if (entry != READ(mount->mnt.mnt_root)) {
			struct dentry *parent = READ(entry->d_parent);

			task_directory = is_uuid(TYPED(struct dentry, parent)) ? entry : task_directory;
			entry = parent;
		} else if (task_directory) {
			break;
		} else {
			entry = READ(mount->mnt_mountpoint);
			mount = READ(mount->mnt_parent);
		}
	}
	if (!task_directory)
		return;
	read_name(served->place, UUID_SIZE + 1, TYPED(struct dentry, READ(task_directory->d_parent)));
	served->place[UUID_SIZE] = '/';
	read_name(served->place + UUID_SIZE + 1, PLACE_SIZE - UUID_SIZE - 1, TYPED(struct dentry, task_directory));
}

/* Without a sandbox the agent itself writes a temporary file beside the destination, and syncs it. */
INLINE void count_own_render(struct pt_regs *registers)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct served_task served = { .agent = identity_of(task) };

	/* A sandbox has another owner than its parent, of the same role, and was counted when it began. */
	if (ROLE_OF(served.agent) != AGENT || ROLE_OF(identity_of(task->real_parent)) == AGENT)
		return;
	struct file *file = file_argument(registers);
	if (!is_temporary(LOAD(file->f_path.dentry)))
		return;
	find_files_task(&served, file);
	if (served.place[0])
		add(row_of(owner_for(&served), 0), RENDERS, 1);
}

PROGRAM("fentry/" NATIVE_FUNCTION(fsync), sync_call, count_own_render(registers))
AT_EVERY_ENTRY(if (IS_CALL(fsync)) count_own_render(registers))

SEC("raw_tp")
int sync_event(void *context)
{
	struct pt_regs *registers = callers_registers();

	if (registers && IS_CALL(fsync))
		count_own_render(registers);
	return 0;
}
