/* fsync and fdatasync by file, and the agent's commits to state.db. signals/fsync.py chooses among the hooks. */
enum { CALLS_MADE, NANOSECONDS };
enum { EMPTY_COMMITS, DATA_COMMITS, BYTES_WRITTEN };
#define COLUMNS 3
#define MAX_ROWS 16384
#include "counts.h"
#include "databases.h"
#include "file_locks.h"
#include "handlers.h"
#include "syncs.h"

struct settings {
	u64 duration_bounds[DURATION_BOUNDS];
};
SETTINGS(struct settings settings);

/* A row's detail, above the file's kind; read by signals/fsync.py. */
#define SYNCED_BY_HOLDER (1 << 2)
#define WRITES (1 << 3)
#define BUCKET_SHIFT 4
#define UNTIMED 0xf

struct sync {
	u64 start;
	u32 detail;
	bool is_fresh; /* it has begun, and event_without_end has not seen it yet */
};
TASK_STORAGE(syncs, struct sync);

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

/* Tells Python of a database even if it lies where no hook sees its syncs. */
SEC("raw_tp/flock_lock_inode")
int note_database(u64 *context)
{
	u32 identity = identity_of(bpf_get_current_task_btf());

	if (ROLE_OF(identity) == AGENT && !(int)context[2])
		database_of(LOCKS_FILE(context[1]), identity);
	return 0;
}

/*
 * bbolt syncs a transaction's pages, writes its meta page, and syncs again. So the first sync that is seen
 * only tells where the file stands. A transaction that changed no key keeps the root of the one before.
 */
INLINE void count_commits(struct database *database, struct file *file)
{
	struct bolt_page meta[2];

	if (!read_meta_pages(meta, file))
		return;
	u64 newest = meta[0].transaction > meta[1].transaction ? meta[0].transaction : meta[1].transaction;
	if (database->transaction && newest > database->transaction) {
		struct row *row = row_of(database->holder, WRITES);

		if (meta[0].root == meta[1].root)
			add(row, EMPTY_COMMITS, newest - database->transaction);
		else
			add(row, DATA_COMMITS, newest - database->transaction);
	}
	database->transaction = newest;
}

/* Returns the detail of the sync's row. */
INLINE u32 examine_sync(struct pt_regs *registers)
{
	u32 identity = identity_of(bpf_get_current_task_btf());
	struct file *file = file_argument(registers);
	struct database *database = database_of(file, identity);

	if (!database)
		return OTHER_FILE;
	if (database->holder != identity)
		return database->kind;
	if (database->kind == STATE_DB)
		count_commits(database, file);
	return database->kind | SYNCED_BY_HOLDER;
}

/* While two kinds of hook are attached, a sync begins twice and ends once. */
INLINE void begin_sync(struct pt_regs *registers)
{
	struct sync *sync = bpf_task_storage_get(&syncs, bpf_get_current_task_btf(), NULL, STORAGE_CREATE);

	if (!sync) {
		increment(&lost_rows);
		return;
	}
	sync->detail = examine_sync(registers);
	sync->is_fresh = true;
	sync->start = bpf_ktime_get_ns();
}

INLINE void end_sync(void)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct sync *sync = bpf_task_storage_get(&syncs, task, NULL, 0);

	if (!sync || !sync->start)
		return;
	u64 duration = bpf_ktime_get_ns() - sync->start;
	u32 bucket = bucket_of(duration, settings.duration_bounds);
	struct row *row = row_of(owner_of(task), sync->detail | bucket << BUCKET_SHIFT);
	*sync = (struct sync){};
	add(row, CALLS_MADE, 1);
	add(row, NANOSECONDS, duration);
}

/* Not vfs_fsync_range, which would miss calls: Debian's Linux 6.1 inlines it. */
AT_ENTRY(fsync, begin_sync(registers))
AT_ENTRY(fdatasync, begin_sync(registers))
AT_EXIT(fsync, end_sync())
AT_EXIT(fdatasync, end_sync())

/* The file systems' own events. They also fire for O_SYNC, msync and io_uring, which no other hook counts. */
INLINE struct pt_regs *registers_of_sync(void)
{
	struct pt_regs *registers = callers_registers();

	return registers && is_sync(registers) ? registers : NULL;
}

SEC("raw_tp")
int event_begins(void *context)
{
	struct pt_regs *registers = registers_of_sync();

	if (registers)
		begin_sync(registers);
	return 0;
}

SEC("raw_tp")
int event_ends(void *context)
{
	if (registers_of_sync())
		end_sync();
	return 0;
}

/* For a file system that does not tell when a sync ends. */
SEC("raw_tp")
int event_without_end(void *context)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct pt_regs *registers = registers_of_sync();

	if (!registers)
		return 0;
	struct sync *sync = bpf_task_storage_get(&syncs, task, NULL, 0);
	if (sync && sync->is_fresh) { /* the tracepoints are timing it */
		sync->is_fresh = false;
		return 0;
	}
	u32 detail = examine_sync(registers) | UNTIMED << BUCKET_SHIFT;
	add(row_of(owner_of(task), detail), CALLS_MADE, 1);
	return 0;
}

/* The only source of the bytes written, and of commits where the agent's mapping cannot be found. */
INLINE void count_write(struct pt_regs *registers, long written)
{
	struct task_struct *task = bpf_get_current_task_btf();
	u32 identity = identity_of(task);
	struct bolt_page page;

	if (ROLE_OF(identity) != AGENT || written <= 0)
		return;
	struct database *database = database_of(file_argument(registers), identity);
	if (!database || database->kind != STATE_DB)
		return;
	struct row *row = row_of(identity, WRITES);
	add(row, BYTES_WRITTEN, written);
	bpf_probe_read_user(&page, sizeof(page), (void *)ARGUMENT_2(task, registers));
	if (page.flags != META_PAGE || page.id > 1) {
		database->wrote_data |= page.flags != FREELIST_PAGE;
	} else if (page.transaction > database->transaction) { /* the write that creates the file has 0 */
		add(row, database->wrote_data ? DATA_COMMITS : EMPTY_COMMITS, 1);
		database->transaction = page.transaction;
		database->wrote_data = false;
	}
}

PROGRAM("fexit/" NATIVE_FUNCTION(pwrite64), spare_writes, count_write(registers, context[1]))

INLINE void begin_traced_sync(void *context, struct pt_regs *registers)
{
	begin_sync(registers);
	bpf_tail_call(context, &entry_handlers, AGENTWORK_HANDLER);
}

AT_EVERY_ENTRY(if (is_sync(registers)) begin_traced_sync(context, registers))
AT_EVERY_EXIT(if (is_sync(registers)) end_sync(); else if (IS_CALL(pwrite64)) count_write(registers, result))
