/*
 * A probe's sums, by owner and by a detail of the probe's choosing. Rows only grow, and Python deletes one
 * only after its owner is gone, so no count can fall between a read and a reset.
 * Define COLUMNS and MAX_ROWS before including this.
 */
#pragma once
#include "owner.h"

struct row_key {
	u32 owner, detail;
};
struct row {
	u64 column[COLUMNS];
};
HASH(rows, struct row_key, struct row, MAX_ROWS);
/* What does not fit `rows` still counts here, by role alone. */
HASH(spill, struct row_key, struct row, 2048);
/* Served as dropped_total under the name of the probe. */
COUNTER(lost_rows);

INLINE struct row *row_in(void *table, struct row_key *key)
{
	struct row *row = bpf_map_lookup_elem(table, key);

	if (row)
		return row;
	struct row empty = {};
	bpf_map_update_elem(table, key, &empty, UPDATE_NOEXIST);
	return bpf_map_lookup_elem(table, key);
}

INLINE struct row *row_of(u32 owner, u32 detail)
{
	struct row_key key = { owner, detail };
	struct row *row = row_in(&rows, &key);

	if (row)
		return row;
	increment(&lost_rows);
	key.owner = ROLE_OF(owner);
	return row_in(&spill, &key);
}

INLINE void add(struct row *row, u32 column, u64 amount)
{
	if (row && amount)
		__sync_fetch_and_add(&row->column[column], amount);
}

#define DURATION_BOUNDS 11

/* The histogram bucket of a duration: the number of bounds that it exceeds. */
INLINE u32 bucket_of(u64 nanoseconds, const volatile u64 *bounds)
{
	u32 bucket = 0;

#pragma unroll
	for (u32 index = 0; index < DURATION_BOUNDS; index++)
		bucket += (bounds[index] - nanoseconds) >> 63;
	return bucket;
}
