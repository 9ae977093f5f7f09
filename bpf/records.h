/* Estimates the requests under TLS from what is not encrypted: the size of each record, and whose turn it is. */
#pragma once
#include "connection.h"

enum { CHANGE_CIPHER_SPEC = 20, APPLICATION_DATA = 23 };
/* Besides its content, a record holds a tag and either its true type or, in TLS 1.2, a nonce. */
enum { TLS13_OVERHEAD = 17, TLS12_OVERHEAD = 24 };
#define MAX_RECORD (16384 + 256)

/* An HTTP/2 frame's header, a window update or a reset, and either of those with a ping. */
enum { EMPTY_FRAME = 9, WORD_FRAME = 13, PING_FRAME = 17 };
/* HTTP/2 shrinks the headers of a repeated request to this. No HTTP/1.1 request is so short. */
#define MAX_REPEATED_REQUEST 24
/* The preface, a frame with up to six settings, and a window update. */
enum { BARE_PREFACE = 24 + EMPTY_FRAME + WORD_FRAME, SETTING_SIZE = 6, MAX_SETTINGS = 6 };

struct record {
	u32 type, size;
};

/* Programs write a record at a time, so one that matters starts its segment. */
INLINE bool read_record(struct record *record, struct __sk_buff *packet, struct segment *segment)
{
	u8 head[9];

	if (segment->size < 6)
		return false;
	/* Only the shortest records of a handshake lack the last bytes. */
	head[5] = head[6] = head[7] = head[8] = 0xff;
	if (segment->size < sizeof(head) ? bpf_skb_load_bytes(packet, segment->offset, head, 5) :
					   bpf_skb_load_bytes(packet, segment->offset, head, sizeof(head)))
		return false;
	u32 size = head[3] << 8 | head[4];
	/* Go's nonce is the record's number. */
	u32 overhead = head[5] | head[6] | head[7] | head[8] ? TLS13_OVERHEAD : TLS12_OVERHEAD;
	*record = (struct record){ head[0], size > overhead ? size - overhead : 0 };
	return head[0] >= CHANGE_CIPHER_SPEC && head[0] <= APPLICATION_DATA && head[1] == 3 && head[2] <= 3 &&
	       size <= MAX_RECORD;
}

/* Handshakes, alerts and HTTP/2's upkeep are neither a request nor an answer. */
INLINE bool is_upkeep(struct record *record)
{
	u32 size = record->size;

	return record->type != APPLICATION_DATA || size <= EMPTY_FRAME || size == WORD_FRAME ||
	       size == 2 * WORD_FRAME || size == WORD_FRAME + PING_FRAME;
}

/*
 * A request starts when the caller speaks after Consul has. HTTP/2 need not wait for its turn, but then its
 * requests are told from their bodies by their small size.
 */
VERIFIED_ALONE int starts_request(struct tls *tls, u32 type, u32 size)
{
	struct record record = { type, size };

	if (!tls || type != APPLICATION_DATA)
		return false;
	bool small = size >= EMPTY_FRAME && size <= MAX_REPEATED_REQUEST, waiting = tls->asked;
	if (small && !waiting)
		tls->multiplexed = true;
	if (is_upkeep(&record))
		return false;
	tls->asked = true;
	if (!tls->begun) {
		u32 settings = size - BARE_PREFACE;

		tls->begun = true;
		tls->may_be_preface = settings <= MAX_SETTINGS * SETTING_SIZE && settings % SETTING_SIZE == 0;
		return true;
	}
	bool after_preface = tls->may_be_preface && tls->multiplexed;
	tls->may_be_preface = false;
	/* The preface has been counted in the place of this first request. */
	return !after_preface && (!waiting || (small && tls->multiplexed));
}
