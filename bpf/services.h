/* On whose behalf the agent calls Consul: the ids that the scanner picks out of a request, as owners. */
#pragma once
#include "owner.h"

struct alloc_id {
	char text[36];
};
struct check_id {
	char hash[32];
};
HASH(served_allocs, struct alloc_id, u32, 8192);
/* A check's id is a hash; only its registration says whose it is. */
HASH(checks, struct check_id, u32, 16384);
COUNTER(lost_services);

enum { CAPTURE_ALLOC = 1, CAPTURE_CHECK = 2, CAPTURE_NEXT_CHECK = 4, CAPTURES = 7 };

struct captures {
	u32 wanted; /* only the agent's requests serve allocations */
	u32 served; /* the owner, once it is known */
	u32 alloc_size, check_size;
	struct alloc_id alloc;
	struct check_id check;
};

/* A service's registration names the allocation and then its checks; a check's, the other way round. */
INLINE void resolve(struct captures *ids)
{
	bool has_alloc = ids->alloc_size == sizeof(ids->alloc), has_check = ids->check_size == sizeof(ids->check);
	/* Linux 6.1 takes a map's key and value from the stack, but not through a function's argument. */
	struct alloc_id alloc = ids->alloc;
	struct check_id check = ids->check;

	if (has_alloc) {
		u32 served = intern(&served_allocs, &alloc, AGENT, &lost_services);

		ids->served = served;
		if (served && has_check && bpf_map_update_elem(&checks, &check, &served, UPDATE_ANY))
			increment(&lost_services);
	} else {
		u32 *served = bpf_map_lookup_elem(&checks, &check);

		ids->served = served ? *served : 0;
	}
}

VERIFIED_ALONE int capture(struct captures *ids, u32 kind, u32 byte)
{
	if (!ids || !ids->wanted)
		return 0;
	u64 alloc_size = ids->alloc_size, check_size = ids->check_size;
	bool complete = false;
	if (kind & CAPTURE_NEXT_CHECK) {
		ids->check_size = 0;
	} else if (kind & CAPTURE_ALLOC && alloc_size < sizeof(ids->alloc)) {
		ids->alloc.text[alloc_size] = byte;
		complete = ++ids->alloc_size == sizeof(ids->alloc);
	} else if (kind & CAPTURE_CHECK && check_size < sizeof(ids->check)) {
		ids->check.hash[check_size] = byte;
		complete = ++ids->check_size == sizeof(ids->check);
	}
	if (complete)
		resolve(ids);
	return 0;
}
