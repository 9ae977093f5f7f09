/*
 * Reads HTTP by a state table that Python builds from the route list (signals/consul_grammar.py). It keeps one state
 * between packets and no text, so a line may be split anywhere and no path or token can leave the kernel.
 */
#pragma once
#include "packet.h"
#include "services.h"

#define BYTE_CLASSES 64
#define STATES 1024

/* A step holds the next state's place in the table, capture bits below it, and facts learnt above. */
#define STATE_MASK ((STATES - 1) * BYTE_CLASSES)
#define FACT_SHIFT 16
enum { FINISHED = 0, REQUEST_START = BYTE_CLASSES, STATUS_START = 2 * BYTE_CLASSES };
/* Set by a whole request line, or by a final status code. */
#define LINE_COMPLETE 0x8000

struct grammar {
	u8 classes[256];
	u32 steps[STATES * BYTE_CLASSES];
};
const volatile struct grammar grammar SEC(".rodata.grammar");

struct scanner {
	u32 state, facts;
	struct captures ids;
};

#define CHUNK_SIZE 64
/* Of one packet. No request line or registration that Consul's clients send comes near it. */
#define MAX_SCAN (256 * CHUNK_SIZE)

INLINE void restart(struct scanner *scanner, u32 state)
{
	scanner->state = state;
	scanner->facts = scanner->ids.served = scanner->ids.alloc_size = scanner->ids.check_size = 0;
}

/* Returns the state after at most one chunk. */
VERIFIED_ALONE int scan_chunk(struct __sk_buff *packet, struct scanner *scanner, u32 offset, u64 size)
{
	u8 bytes[CHUNK_SIZE] = {};

	if (!scanner)
		return FINISHED;
	if (size > CHUNK_SIZE)
		size = CHUNK_SIZE;
	size -= 1;
	OPAQUE(size);
	size = (size & (CHUNK_SIZE - 1)) + 1;
	if (bpf_skb_load_bytes(packet, offset, bytes, size))
		return scanner->state = FINISHED;

	u64 state = scanner->state & STATE_MASK;
	u32 seen = 0;
	for (u64 index = 0; index < CHUNK_SIZE; index++) {
		u64 class = grammar.classes[bytes[index]] & (BYTE_CLASSES - 1);

		/* The compiler would turn the sum into an `or`, whose bounds Linux 6.1 cannot follow. */
		OPAQUE(class);
		u32 step = grammar.steps[state + class];
		seen |= step;
		state = step & STATE_MASK;
		if (__builtin_expect(step & CAPTURES, 0))
			capture(&scanner->ids, step, bytes[index]);
		if (state == FINISHED || index + 1 >= size)
			break;
	}
	scanner->facts |= seen >> FACT_SHIFT;
	return scanner->state = state;
}

VERIFIED_ALONE int scan_rest(struct __sk_buff *packet, struct scanner *scanner, u32 offset, u32 size)
{
#pragma nounroll
	for (u32 done = CHUNK_SIZE; done < MAX_SCAN; done += CHUNK_SIZE)
		if (done >= size || scan_chunk(packet, scanner, offset + done, size - done) == FINISHED)
			return false;
	if (!scanner || size <= MAX_SCAN)
		return false;
	scanner->state = FINISHED;
	return true;
}

/* Returns whether it gave up before the end of a very long packet. Most lines end in their first chunk. */
INLINE bool scan(struct __sk_buff *packet, struct scanner *scanner, u32 offset, u32 size)
{
	return scan_chunk(packet, scanner, offset, size) != FINISHED && scan_rest(packet, scanner, offset, size);
}
