/* Follows the requests and replies of one connection. It works alike at either end.
 * A request starts at the first new byte after a final status line, so no body is taken for one.
 */
#pragma once
#include "records.h"

/* The facts of a status line, and a row's detail; see signals/consul.py. */
#define CODE_MASK 0xfff /* one digit in each four bits; 0 is `none` */
#define CODE_SHIFT 12
#define BUCKET_SHIFT 24
#define UNTIMED 0xf
#define ANSWERED (1 << 28)

/* Beyond any TCP window: a segment further ahead than this does not belong to the stream. */
#define MAX_GAP (1 << 27)
/* Of the fixed 429 reply that Consul writes to a connection past its cap. */
#define REFUSAL_SIZE 180

/* Moves a stream's mark past a segment, and returns by how much: a retransmission moves it by nothing. */
INLINE u32 advance(u32 *mark, struct segment *segment)
{
	u32 end = segment->sequence + segment->size;

#pragma unroll
	for (int attempt = 0; attempt < 3; attempt++) {
		u32 before = *(volatile u32 *)mark;

		if (end - before - 1 >= MAX_GAP)
			break;
		/* Two CPUs may deliver to one socket at once. */
		if (__sync_val_compare_and_swap(mark, before, end) == before)
			return end - before;
	}
	return 0;
}

INLINE void book_held_bytes(struct connection *connection)
{
	struct progress *progress = &connection->progress;
	u64 bytes = __sync_lock_test_and_set(&progress->held_bytes, 0);

	if (bytes)
		add(row_for(connection, progress->charged, progress->request & ROUTE_MASK), REQUEST_BYTES, bytes);
}

/* Counts the request in flight, unless the answer and the close race and the other one has. */
INLINE bool finish_request(struct connection *connection, u32 code, u32 response_bytes)
{
	struct progress *progress = &connection->progress;

	if (__sync_lock_test_and_set(&progress->phase, IDLE) < REQUEST_BODY)
		return false;
	if (progress->held_bytes)
		book_held_bytes(connection);
	u32 request = progress->request;
	bool timed = code && !(request & BLOCKING);
	u64 duration = timed ? progress->first_byte_at - progress->asked_at : 0;
	u32 bucket = timed ? bucket_of(duration, settings.duration_bounds) : UNTIMED;
	u32 detail = ANSWERED | bucket << BUCKET_SHIFT | code << CODE_SHIFT | (request & (METHOD_MASK | ROUTE_MASK));
	struct row *row = row_for(connection, progress->charged, detail);
	progress->rejected = code >= 0x300 && request & MAY_HAVE_BODY;
	add(row, REQUESTS, 1);
	add(row, NANOSECONDS, duration);
	add(row, RESPONSE_BYTES, response_bytes);
	return true;
}

INLINE void forget_request(struct connection *connection)
{
	connection->progress.request = 0;
	connection->progress.charged = connection->standing.caller;
}

/* No answer will reach the caller, or be seen, any more. */
VERIFIED_ALONE int give_up_request(struct connection *connection)
{
	if (!connection)
		return 0;
	if (connection->progress.phase == REQUEST_LINE)
		forget_request(connection);
	finish_request(connection, 0, 0);
	book_held_bytes(connection);
	return 0;
}

/* A segment that acknowledges bytes which were never seen, besides a FIN, shows that packets were missed. */
INLINE void catch_up(struct connection *connection, struct segment *segment, u32 *own_mark, u32 *other_mark)
{
	struct progress *progress = &connection->progress;

	if (__builtin_expect(segment->acknowledged - *other_mark - 2 < MAX_GAP, 0)) {
		give_up_request(connection);
		forget_request(connection);
		*own_mark = segment->sequence;
		*other_mark = segment->acknowledged;
		/* An older connection's marks were read while it moved on. */
		progress->missed = progress->opened_at || progress->seen;
		report_missed(connection);
	}
	progress->seen = true;
}

/* Returns whether the bytes sent so far can be booked. */
INLINE bool follow_request(struct __sk_buff *packet, struct connection *connection, struct segment *segment)
{
	struct progress *progress = &connection->progress;
	struct scanner *scanner = &progress->scanner;
	u32 skipped = progress->request_sequence - segment->sequence;

	if (skipped >= segment->size)
		return false;
	progress->request_sequence = segment->sequence + segment->size;
	scanner->ids.wanted = ROLE_OF(connection->standing.caller) == AGENT;
	if (scan(packet, scanner, segment->offset + skipped, segment->size - skipped) && scanner->facts & ROUTE_MASK)
		scanner->facts |= LINE_COMPLETE;
	if (!(scanner->facts & LINE_COMPLETE)) {
		if (scanner->state != FINISHED)
			return false;
		weigh_if_in_doubt(connection, STRANGE_BYTES);
		if (!progress->rejected)
			forget_request(connection);
		progress->phase = IDLE;
		return true;
	}
	if (progress->phase == REQUEST_LINE) {
		bool is_consuls = (scanner->facts & ROUTE_MASK) >= FIRST_API_ROUTE;

		weigh_if_in_doubt(connection, is_consuls ? CONSUL_REQUEST : HTTP_REQUEST);
		progress->request = scanner->facts;
		progress->status_sequence = progress->received;
		progress->asked_at = bpf_ktime_get_ns();
		progress->first_byte_at = 0;
	}
	progress->charged = scanner->ids.served ?: connection->standing.caller;
	if (scanner->ids.wanted && scanner->state != FINISHED) {
		progress->phase = REQUEST_BODY;
		return scanner->ids.served;
	}
	restart(scanner, STATUS_START);
	progress->phase = WAITING;
	return true;
}

/* Returns whether the connection speaks TLS. */
INLINE bool follow_callers_record(struct __sk_buff *packet, struct connection *connection, struct segment *segment)
{
	struct tls *tls = &connection->progress.tls;
	struct record record;

	if (!connection->progress.request && read_record(&record, packet, segment)) {
		tls->in_use = true;
		weigh_if_in_doubt(connection, TLS_RECORD);
		if (starts_request(tls, record.type, record.size))
			add(row_for(connection, connection->standing.caller, NO_ROUTE), TLS_EXCHANGES, 1);
	}
	return tls->in_use;
}

INLINE void see_request(struct __sk_buff *packet, struct connection *connection, struct segment *segment)
{
	struct progress *progress = &connection->progress;

	catch_up(connection, segment, &progress->sent, &progress->received);
	u32 fresh = advance(&progress->sent, segment);
	if (fresh)
		__sync_fetch_and_add(&progress->held_bytes, fresh);
	if (fresh && progress->phase == IDLE && !follow_callers_record(packet, connection, segment)) {
		restart(&progress->scanner, REQUEST_START);
		progress->request_sequence = segment->sequence + segment->size - fresh;
		progress->phase = REQUEST_LINE;
	}
	u32 phase = progress->phase;
	if (phase != IDLE && phase != WAITING && !follow_request(packet, connection, segment))
		return;
	/* The connection may yet turn out to be Consul's before the answer comes. */
	if (connection->standing.is_api || progress->phase == IDLE)
		book_held_bytes(connection);
}

/* Returns whether the segment completed the status line. Its bytes may have been counted already. */
INLINE bool follow_status(struct __sk_buff *packet, struct progress *progress, struct segment *segment)
{
	u32 skipped = progress->status_sequence - segment->sequence;

	if (progress->phase < REQUEST_BODY || skipped >= segment->size)
		return false;
	if (progress->phase == REQUEST_BODY) {
		restart(&progress->scanner, STATUS_START);
		progress->phase = WAITING;
	}
	if (!progress->first_byte_at)
		progress->first_byte_at = bpf_ktime_get_ns();
	progress->status_sequence = segment->sequence + segment->size;
	scan(packet, &progress->scanner, segment->offset + skipped, segment->size - skipped);
	return progress->scanner.state == FINISHED;
}

INLINE void follow_consuls_record(struct __sk_buff *packet, struct progress *progress, struct segment *segment)
{
	struct record record;

	if (!read_record(&record, packet, segment) || is_upkeep(&record) || record.size == PING_FRAME)
		return;
	progress->tls.asked = false;
	progress->told_off = record.size == REFUSAL_SIZE && !progress->tls.multiplexed;
}

INLINE bool is_plain_refusal(struct __sk_buff *packet, struct segment *segment)
{
	struct word status = {};

	return segment->size == REFUSAL_SIZE && !bpf_skb_load_bytes(packet, segment->offset, &status, sizeof(status)) &&
	       STARTS_WITH(status.text, "HTTP/1.1 429");
}

INLINE void see_response(struct __sk_buff *packet, struct connection *connection, struct segment *segment)
{
	struct progress *progress = &connection->progress;

	catch_up(connection, segment, &progress->received, &progress->sent);
	u32 fresh = advance(&progress->received, segment);
	if (fresh && progress->tls.in_use)
		follow_consuls_record(packet, progress, segment);
	else if (segment->sequence == progress->handshake.server)
		progress->told_off = is_plain_refusal(packet, segment);
	if (follow_status(packet, progress, segment)) {
		u32 facts = progress->scanner.facts;

		if (finish_request(connection, facts & LINE_COMPLETE ? facts & CODE_MASK : 0, fresh))
			return;
	}
	if (!fresh)
		return;
	if (progress->phase == REQUEST_LINE) {
		forget_request(connection);
		/* The rest of the line passed out of order, and will not come again. */
		if (progress->request_sequence != progress->sent)
			give_up_request(connection);
	}
	add(row_for(connection, progress->charged, progress->request & ROUTE_MASK), RESPONSE_BYTES, fresh);
}
