/*
 * Stacks at calls to Consul, /proc scans, syncs and on CPU, for `allocscope explain`. Each goes to Python at once,
 * so that a short-lived process may still be there to have its addresses named.
 */
#include "nomad_calls.h"
#include "owner.h"
#include "ports.h"
#include "procfs.h"
#include "socket.h"
#include "syncs.h"

HELPER(67, long, bpf_get_stack, void *context, void *to, u32 size, u64 flags);
HELPER(131, void *, bpf_ringbuf_reserve, void *ring, u64 size, u64 flags);
HELPER(132, void, bpf_ringbuf_submit, void *data, u64 flags);
enum { KERNEL_STACK = 0, USER_STACK = 1 << 8 };

struct mm_struct___image {
	unsigned long start_code, end_code, start_stack;
	struct file *exe_file;
} __attribute__((preserve_access_index));

/* With a pid: that process and its descendants of the same owner. Else every owner that is not ignored. */
struct settings {
	u32 pid, owner;
};
SETTINGS(struct settings settings);
HASH(ignored, u32, u8, 65536);
#define MAX_ANCESTORS 32

/* A program as it is laid out in memory. A fork keeps it, and an exec changes it. */
struct image {
	u64 inode, start_code, end_code, start_stack;
};
/* The layout is read by commands/stacks/recorder.py. */
enum event { CONSUL_CALL, SCAN, STATE_DB_SYNC, SYNC, ON_CPU, EVENTS };
struct sample {
	u16 event;
	u16 route; /* and the method, of a call that Nomad makes to Consul */
	u32 owner, pid, parent_pid;
	struct word command;
	struct image image, parent_image;
	u64 user[127], kernel[64];
};
SHARED(sample);
RINGBUF(samples, 16 * 1024 * 1024);

/* A task can sync a million times a second. Past 15,000 of a kind, the rest are only counted. */
#define PERIOD_SHIFT 26 /* 67 ms */
#define SAMPLES_PER_PERIOD 1000
struct ration {
	u64 missed, period, taken;
};
MAP(rations, MAP_ARRAY, u32, struct ration, EVENTS, 0);

INLINE struct sample *reserve_sample(u32 event)
{
	struct ration *ration = bpf_map_lookup_elem(&rations, &event);
	u64 period = bpf_ktime_get_ns() >> PERIOD_SHIFT;
	struct sample *sample = NULL;

	if (!ration)
		return NULL;
	if (ration->period != period) {
		ration->period = period;
		ration->taken = 0;
	}
	if (ration->taken++ < SAMPLES_PER_PERIOD)
		sample = bpf_ringbuf_reserve(&samples, sizeof(*sample), 0);
	if (!sample)
		__sync_fetch_and_add(&ration->missed, 1);
	return sample;
}

INLINE bool is_wanted(struct task_struct *task, u32 owner)
{
	if (!settings.pid)
		return owner && !bpf_map_lookup_elem(&ignored, &owner);
	if (owner != settings.owner)
		return false;
	for (int generation = 0; generation < MAX_ANCESTORS; generation++) {
		u32 pid = READ(task->tgid);

		if (pid == settings.pid || !pid)
			return pid;
		task = READ(task->real_parent);
	}
	return false;
}

INLINE void read_image(struct image *image, struct task_struct *task)
{
	struct mm_struct___image *memory = (void *)READ(task->mm);

	image->inode = READ(READ(READ(memory->exe_file)->f_inode)->i_ino);
	image->start_code = READ(memory->start_code);
	image->end_code = READ(memory->end_code);
	image->start_stack = READ(memory->start_stack);
}

/* A sample with all but its stacks, or NULL if there is to be none. */
INLINE struct sample *begin_sample(enum event event)
{
	struct task_struct *task = bpf_get_current_task_btf();
	u32 owner = identity_of(task);
	struct sample *sample = is_wanted(task, owner) ? reserve_sample(event) : NULL;

	if (!sample)
		return NULL;
	sample->event = event;
	sample->route = 0;
	sample->owner = owner;
	sample->pid = task->tgid;
	sample->parent_pid = task->real_parent->tgid;
	read_command(&sample->command, task);
	read_image(&sample->image, task);
	read_image(&sample->parent_image, task->real_parent);
	return sample;
}

INLINE void record(void *context, enum event event)
{
	struct sample *sample = begin_sample(event);

	if (!sample)
		return;
	/* The helper fills what it does not use with zeros. At a system call the kernel's stack is only ours. */
	bpf_get_stack(context, sample->user, sizeof(sample->user), USER_STACK);
	if (event == ON_CPU)
		bpf_get_stack(context, sample->kernel, sizeof(sample->kernel), KERNEL_STACK);
	else
		__builtin_memset(sample->kernel, 0, sizeof(sample->kernel));
	bpf_ringbuf_submit(sample, 0);
}

INLINE void record_sync(void *context, struct pt_regs *registers)
{
	bool by_agent = ROLE_OF(identity_of(bpf_get_current_task_btf())) == AGENT;
	struct word name = {};

	read_name(name.text, sizeof(name), LOAD(file_argument(registers)->f_path.dentry));
	record(context, by_agent && EQUALS(name.text, "state.db") ? STATE_DB_SYNC : SYNC);
}

AT_SCAN(record(context, SCAN))
AT_ENTRY(fsync, record_sync(context, registers))
AT_ENTRY(fdatasync, record_sync(context, registers))
AT_EVERY_ENTRY(if (is_sync(registers)) record_sync(context, registers);
	       else if (scan_begun_by(registers)) record(context, SCAN))

/* By socket, the bytes that it had received at its last send; by goroutine, the address of its last call's URL. */
MAP(last_calls, MAP_LRU_HASH, u64, u64, 4096, 0);

INLINE bool is_new_call(u64 key, u64 mark)
{
	u64 *last = bpf_map_lookup_elem(&last_calls, &key);

	if (last && *last == mark)
		return false;
	bpf_map_update_elem(&last_calls, &key, &mark, UPDATE_ANY);
	return true;
}

struct sk_buff {
	struct sock *sk;
	u32 data_len;
} __attribute__((preserve_access_index));

/* A call begins with the first data that is sent since the socket last received any. */
SEC("tp_btf/net_dev_queue")
int record_send(u64 *context)
{
	struct sk_buff *packet = (void *)context[0];
	struct sock *socket = packet->sk;

	if (!socket || !packet->data_len || socket->sk_protocol != PROTOCOL_TCP)
		return 0;
	if (port_flags(peer_port(socket)) & DIALLED && is_new_call((u64)socket, TCP_MEMBER(socket, rcv_nxt)))
		record(context, CONSUL_CALL);
	return 0;
}

SEC("uprobe")
int record_nomads_call(struct pt_regs___go *registers)
{
	struct go_call call;

	read_go_call(&call, registers);
	/* A function that finds its stack too small grows it, and starts again. */
	struct sample *sample = is_new_call(call.goroutine, call.request.url) ? begin_sample(CONSUL_CALL) : NULL;
	if (!sample)
		return 0;
	sample->route = route_of(&call.request);
	/* The function has no frame yet, so the frame pointers lead past its caller. */
	bpf_get_stack(registers, sample->user + 1, sizeof(sample->user) - sizeof(u64), USER_STACK);
	sample->user[0] = sample->user[1];
	sample->user[1] = call.return_address;
	__builtin_memset(sample->kernel, 0, sizeof(sample->kernel));
	bpf_ringbuf_submit(sample, 0);
	return 0;
}

SEC("perf_event")
int sample_cpu(void *context)
{
	record(context, ON_CPU);
	return 0;
}
