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
	/* A folio begins with its flags. */
	if (!(READ(*(u64 *)folio) >> ENUM_VALUE(enum pageflags___head, PG_head) & 1))
		return 1;
	if (FIELD_EXISTS(struct folio___6_15, _nr_pages))
		return READ(((struct folio___6_15 *)folio)->_nr_pages);
	if (FIELD_EXISTS(struct folio___6_1, _folio_nr_pages))
		return READ(((struct folio___6_1 *)folio)->_folio_nr_pages);
	return 1;
}

/* A write marks its pages dirty before it sets the file's new size. A raw tracepoint loads on any kernel. */
SEC("raw_tp/writeback_dirty_folio")
int count_append(u64 *context)
{
	if (!FIELD_EXISTS(struct folio___index, index))
		return 0;
	struct folio___index *folio = TYPED(struct folio___index, (void *)context[0]);
	struct inode *inode = LOAD(TYPED(struct address_space___host, (void *)context[1])->host);
	u64 size = LOAD(((struct inode___size *)inode)->i_size), start = LOAD(folio->index);
	u64 before = (size + (1 << settings.page_shift) - 1) >> settings.page_shift, end = start + pages_of(folio);

	if (end <= before)
		return 0;
	u32 device = LOAD(LOAD(inode->i_sb)->s_dev);
	if (bpf_map_lookup_elem(&watched_disks, &device))
		add(row_of(usage_owner_of(bpf_get_current_task_btf()), 0), APPENDED,
		    (end - (start > before ? start : before)) << settings.page_shift);
	return 0;
}
