/* Nomad's bbolt files: which they are, and what the agent's own mapping of one says. */
#pragma once
#include "owner.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct file_system_type {
	const char *name;
};
struct super_block___typed {
	struct file_system_type *s_type;
};
struct rb_node___mapping {
	struct rb_node___mapping *rb_right, *rb_left;
};
struct address_space___mapping {
	struct {
		struct {
			struct rb_node___mapping *rb_node;
		} rb_root;
	} i_mmap;
};
struct file___mapping {
	struct address_space___mapping *f_mapping;
};
struct vm_area_struct___mapping {
	unsigned long vm_start, vm_pgoff;
	struct mm_struct *vm_mm;
	struct {
		struct rb_node___mapping rb;
	} shared;
};
#pragma clang attribute pop

enum file_kind { OTHER_FILE, STATE_DB, RAFT_DB };

/* The generation tells a new file from a deleted one that had its inode number. */
struct file_key {
	u64 inode;
	u32 device, generation;
};
struct database {
	u64 transaction; /* the newest that was seen; 0 before the first */
	struct word file_system;
	u32 holder, kind;
	u32 wrote_data; /* since the last commit */
};
MAP(databases, MAP_LRU_HASH, struct file_key, struct database, 256, 0);
/* Python looks at the table only when this has risen. */
COUNTER(databases_found);

/* A file is one of Nomad's databases if an agent has it open under that name, with bbolt's lock on it. */
INLINE struct database *database_of(struct file *file, u32 identity)
{
	struct inode *inode = LOAD(file->f_inode);

	if (!LOAD(inode->i_flctx) || ROLE_OF(identity) == CONSUL)
		return NULL;
	struct file_key key = { LOAD(inode->i_ino), LOAD(LOAD(inode->i_sb)->s_dev), LOAD(inode->i_generation) };
	struct database *database = bpf_map_lookup_elem(&databases, &key);
	if (ROLE_OF(identity) != AGENT || (database && database->holder == identity))
		return database;

	struct word name = {};
	read_name(name.text, sizeof(name), LOAD(file->f_path.dentry));
	u32 kind = EQUALS(name.text, "state.db") ? STATE_DB : EQUALS(name.text, "raft.db") ? RAFT_DB : OTHER_FILE;
	if (kind == OTHER_FILE)
		return database;
	struct database found;
	__builtin_memset(&found, 0, sizeof(found));
	found.holder = identity;
	found.kind = kind;
	struct super_block___typed *volume = (void *)LOAD(inode->i_sb);
	bpf_probe_read_kernel_str(&found.file_system, sizeof(found.file_system), READ(READ(volume->s_type)->name));
	bpf_map_update_elem(&databases, &key, &found, UPDATE_ANY);
	increment(&databases_found);
	return bpf_map_lookup_elem(&databases, &key);
}

/* Three levels of the tree of a file's mappings. Besides the agent, hardly anything maps its database. */
#define MAX_MAPPINGS 7

/* Where the current process has mapped the start of a file, or 0. */
INLINE u64 mapped_at(struct file *file)
{
	struct rb_node___mapping *nodes[MAX_MAPPINGS] = {
		READ(READ(((struct file___mapping *)file)->f_mapping)->i_mmap.rb_root.rb_node)
	};
	struct mm_struct *memory = bpf_get_current_task_btf()->mm;

#pragma unroll
	for (u32 index = 0; index < MAX_MAPPINGS; index++) {
		struct vm_area_struct___mapping *area =
			(void *)nodes[index] - FIELD_OFFSET(struct vm_area_struct___mapping, shared.rb);

		if (READ(area->vm_mm) == memory && !READ(area->vm_pgoff))
			return READ(area->vm_start);
		if (2 * index + 2 < MAX_MAPPINGS) {
			nodes[2 * index + 1] = READ(nodes[index]->rb_left);
			nodes[2 * index + 2] = READ(nodes[index]->rb_right);
		}
	}
	return 0;
}

/* The start of a bbolt page. What follows the flags holds only for the two meta pages, which begin the file. */
struct bolt_page {
	u64 id;
	u16 flags;
	u8 unread[14];
	u32 page_size, unread_flags;
	u64 root, unread_positions[3], transaction;
};
enum { META_PAGE = 0x04, FREELIST_PAGE = 0x10 };

/* bbolt looks at both before each transaction, so they are in memory when it syncs. */
INLINE bool read_meta_pages(struct bolt_page pages[2], struct file *file)
{
	void *start = (void *)mapped_at(file);

	return start && !bpf_probe_read_user(&pages[0], sizeof(pages[0]), start) &&
	       !bpf_probe_read_user(&pages[1], sizeof(pages[1]), start + pages[0].page_size);
}
