/* fsync and fdatasync by file, and the agent's writes and commits to state.db. */
enum { CALLS_MADE, NANOSECONDS };
enum { EMPTY_COMMITS, DATA_COMMITS, BYTES_WRITTEN };
#define COLUMNS 3
#define MAX_ROWS 16384
#include "counts.h"
#include "syscall.h"

struct settings {
	u64 duration_bounds[DURATION_BOUNDS];
};
SETTINGS(struct settings settings);

/* A row's detail; read by signals/fsync.py. */
enum file_kind { OTHER_FILE, STATE_DB, RAFT_DB };
#define SYNCED_BY_HOLDER (1 << 2)
#define WRITES (1 << 3)
#define BUCKET_SHIFT 4

/* The generation tells a new file from a deleted one that had its inode number. */
struct file_key {
	u64 inode;
	u32 device, generation;
};
struct database {
	u32 holder, kind;
	u32 wrote_data; /* since the last commit */
};
MAP(databases, MAP_LRU_HASH, struct file_key, struct database, 256, 0);

struct sync {
	u64 start;
	u32 detail;
};
TASK_STORAGE(syncs, struct sync);

/* A file is one of Nomad's databases if an agent has it open under that name, with bbolt's lock on it. */
INLINE struct database *database_of(struct file *file, u32 identity)
{
	struct inode *inode = LOAD(file->f_inode);

	if (!LOAD(inode->i_flctx) || ROLE_OF(identity) == CONSUL)
		return NULL;
	struct file_key key = { LOAD(inode->i_ino), LOAD(LOAD(inode->i_sb)->s_dev), LOAD(inode->i_generation) };
	struct database *database = bpf_map_lookup_elem(&databases, &key);
	if (ROLE_OF(identity) != AGENT || (database && database->holder == identity))
		return database;

	struct word name = {};
	read_name(name.text, sizeof(name), LOAD(file->f_path.dentry));
	struct database found = {
		.holder = identity,
		.kind = EQUALS(name.text, "state.db") ? STATE_DB : EQUALS(name.text, "raft.db") ? RAFT_DB : OTHER_FILE,
	};
	if (found.kind == OTHER_FILE)
		return database;
	bpf_map_update_elem(&databases, &key, &found, UPDATE_ANY);
	return bpf_map_lookup_elem(&databases, &key);
}

SEC("iter/task_file")
int find_databases(struct bpf_iter__task_file *context)
{
	struct task_struct *task = context->task;
	struct file *file = context->file;
	u32 identity = task ? identity_of(task) : 0;

	if (file && ROLE_OF(identity) == AGENT)
		database_of(file, identity);
	return 0;
}

INLINE void begin_sync(struct pt_regs *registers)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct sync *sync = bpf_task_storage_get(&syncs, task, NULL, STORAGE_CREATE);

	if (!sync) {
		increment(&lost_rows);
		return;
	}
	u32 identity = identity_of(task);
	struct database *database = database_of(file_of(task, ARGUMENT_1(task, registers)), identity);
	sync->detail = database ? database->kind | (database->holder == identity ? SYNCED_BY_HOLDER : 0) : OTHER_FILE;
	sync->start = bpf_ktime_get_ns();
}
ON_ENTER(fsync, begin_sync)
ON_ENTER(fdatasync, begin_sync)

INLINE void end_sync(struct pt_regs *registers, long result)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct sync *sync = bpf_task_storage_get(&syncs, task, NULL, 0);

	if (!sync || !sync->start)
		return;
	u64 duration = bpf_ktime_get_ns() - sync->start;
	u32 bucket = bucket_of(duration, settings.duration_bounds);
	struct row *row = row_of(owner_of(task), sync->detail | bucket << BUCKET_SHIFT);
	sync->start = 0;
	add(row, CALLS_MADE, 1);
	add(row, NANOSECONDS, duration);
}
ON_EXIT(fsync, end_sync)
ON_EXIT(fdatasync, end_sync)

/* The start of a bbolt page; only a meta page has a transaction id. */
struct bolt_page {
	u64 id;
	u16 flags;
	u8 unread[54];
	u64 transaction;
};
enum { META_PAGE = 0x04, FREELIST_PAGE = 0x10 };

INLINE void count_write(struct pt_regs *registers, long written)
{
	struct task_struct *task = bpf_get_current_task_btf();
	u32 identity = identity_of(task);
	struct bolt_page page;

	if (ROLE_OF(identity) != AGENT || written <= 0)
		return;
	struct database *database = database_of(file_of(task, ARGUMENT_1(task, registers)), identity);
	if (!database || database->kind != STATE_DB)
		return;
	struct row *row = row_of(identity, WRITES);
	add(row, BYTES_WRITTEN, written);
	bpf_probe_read_user(&page, sizeof(page), (void *)ARGUMENT_2(task, registers));
	if (page.flags != META_PAGE || page.id > 1) {
		database->wrote_data |= page.flags != FREELIST_PAGE;
	} else if (page.transaction) { /* 0 is the write that creates the file */
		add(row, database->wrote_data ? DATA_COMMITS : EMPTY_COMMITS, 1);
		database->wrote_data = false;
	}
}
ON_EXIT(pwrite64, count_write)
