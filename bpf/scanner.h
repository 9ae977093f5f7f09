/*
 * Reads HTTP by the state table of grammar.h. It keeps one state between packets and no text, so a line may be
 * split anywhere and no path or token can leave the kernel.
 */
#pragma once
#include "grammar.h"
#include "packet.h"
#include "services.h"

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
		u32 step = step_from(state, bytes[index]);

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
