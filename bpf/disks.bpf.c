/* By how much each owner makes files longer on the disks under Nomad's allocations. Rewriting a file adds nothing. */
enum { APPENDED };
#define COLUMNS 1
#define MAX_ROWS 16384
#include "counts.h"

struct settings {
	u32 page_shift;
};
SETTINGS(struct settings settings);

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct inode___size {
	s64 i_size;
};
struct address_space___host {
	struct inode *host;
};
struct folio___index {
	unsigned long index;
};
/* Linux 6.18 wrapped the flags in a structure. */
struct folio___bare {
	unsigned long flags;
};
struct folio___wrapped {
	struct {
		unsigned long f;
	} flags;
};
/* A large folio keeps its length under one of these names. */
struct folio___6_1 {
	u32 _folio_nr_pages;
};
struct folio___6_15 {
	u32 _nr_pages;
};
#pragma clang attribute pop

enum pageflags___head { PG_head };

HASH(watched_disks, u32, u32, 64);

INLINE u64 pages_of(void *folio)
{
	u64 flags = FIELD_EXISTS(struct folio___bare, flags) ? ((struct folio___bare *)folio)->flags :
							       ((struct folio___wrapped *)folio)->flags.f;

	if (!(flags >> ENUM_VALUE(enum pageflags___head, PG_head) & 1))
		return 1;
	if (FIELD_EXISTS(struct folio___6_15, _nr_pages))
		return READ(((struct folio___6_15 *)folio)->_nr_pages);
	if (FIELD_EXISTS(struct folio___6_1, _folio_nr_pages))
		return READ(((struct folio___6_1 *)folio)->_folio_nr_pages);
	return 1;
}

/* Finding the owner would add a tenth to the writing of a page, so a longer file counts in steps of so many. */
#define STEP 32

INLINE u64 counted_of(u64 pages)
{
	return pages < STEP ? pages : pages / STEP * STEP;
}

/* A write marks its pages dirty before it sets the file's new size. */
SEC("tp_btf/writeback_dirty_folio")
int count_append(u64 *context)
{
	struct folio___index *folio = (void *)context[0];
	struct address_space___host *mapping = (void *)context[1];
	u64 start = counted_of(folio->index), end = counted_of(folio->index + pages_of(folio));

	if (end == start || !mapping)
		return 0;
	struct inode *inode = mapping->host;
	u64 size = ((struct inode___size *)inode)->i_size;
	u64 before = counted_of((size + (1 << settings.page_shift) - 1) >> settings.page_shift);
	u32 device = inode->i_sb->s_dev;

	if (end > before && bpf_map_lookup_elem(&watched_disks, &device))
		add(row_of(usage_owner_of(bpf_get_current_task_btf()), 0), APPENDED,
		    (end - (start > before ? start : before)) << settings.page_shift);
	return 0;
}
