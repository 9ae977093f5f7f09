/* Reads a call to Consul where Nomad makes it, before any TLS: at the entry of api.(*Client).doRequest. */
#pragma once
#include "grammar.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct pt_regs___go {
#if defined(TARGET_x86_64)
	unsigned long bx, r14, sp;
#elif defined(TARGET_aarch64)
	u64 regs[31];
#endif
};
#pragma clang attribute pop

struct go_string {
	u64 address, size;
};
/* The start of api.request, and where url.URL has its path. */
struct go_request {
	u64 config;
	struct go_string method;
	u64 url;
};
#define URL_PATH 56

struct go_call {
	u64 goroutine, return_address;
	struct go_request request;
};

/* Go passes arguments in registers since 1.17, and on arm64 since 1.18. */
INLINE void read_go_call(struct go_call *call, struct pt_regs___go *registers)
{
#if defined(TARGET_x86_64)
	u64 request = registers->bx;

	call->goroutine = registers->r14;
	bpf_probe_read_user(&call->return_address, sizeof(u64), (void *)registers->sp);
#elif defined(TARGET_aarch64)
	u64 request = registers->regs[1];

	call->goroutine = registers->regs[28];
	call->return_address = registers->regs[30];
#endif
	bpf_probe_read_user(&call->request, sizeof(call->request), (void *)request);
}

/* Every route is known within so many bytes of its path. */
#define MAX_WORD 48

/* Follows the table through the start of a string and then a space, and returns the last step with all facts. */
VERIFIED_ALONE int read_word(u32 step, u64 address, u64 size)
{
	u8 bytes[MAX_WORD];
	u32 facts = step >> FACT_SHIFT;

	__builtin_memset(bytes, ' ', sizeof(bytes));
	OPAQUE(size);
	if (size >= MAX_WORD)
		size = MAX_WORD - 1;
	if (bpf_probe_read_user(bytes, size, (void *)address))
		return FINISHED;
#pragma nounroll
	for (u64 index = 0; index < MAX_WORD; index++) {
		step = step_from(step & STATE_MASK, bytes[index]);
		facts |= step >> FACT_SHIFT;
		if (bytes[index] == ' ')
			break;
	}
	return facts << FACT_SHIFT | (step & STATE_MASK);
}

/* The method and the route, as facts of a request line. The path itself goes no further. */
INLINE u32 route_of(struct go_request *request)
{
	struct go_string path;

	bpf_probe_read_user(&path, sizeof(path), (void *)request->url + URL_PATH);
	u32 step = read_word(REQUEST_START, request->method.address, request->method.size);
	step = read_word(step, path.address, path.size);
	return step >> FACT_SHIFT & (METHOD_MASK | ROUTE_MASK);
}
