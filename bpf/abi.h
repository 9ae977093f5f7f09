/* The part of the BPF ABI that the probes use. With it, building them needs a compiler and no headers. */
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int s32;
typedef long long s64;
typedef _Bool bool;
#define true 1
#define false 0
#define NULL ((void *)0)

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline, unused))
/* A global function is verified once, alone, which keeps loops cheap to verify. */
#define VERIFIED_ALONE __attribute__((noinline))
/* Stops the compiler from dropping a bounds check that it can prove and the verifier cannot. */
#define OPAQUE(variable) asm volatile("" : "+r"(variable))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* The kernel lets only programs under a GPL-compatible licence read its structures. */
char LICENSE[] SEC("license") = "GPL";

enum {
	MAP_HASH = 1,
	MAP_ARRAY = 2,
	MAP_PROG_ARRAY = 3,
	MAP_PERCPU_ARRAY = 6,
	MAP_LRU_HASH = 9,
	MAP_SK_STORAGE = 24,
	MAP_RINGBUF = 27,
	MAP_TASK_STORAGE = 29,
};
enum { NO_PREALLOC = 1 };
enum { UPDATE_ANY = 0, UPDATE_NOEXIST = 1 };
enum { STORAGE_CREATE = 1 };

/* libbpf reads a map's definition from the types of these members. */
#define MAP(name, kind, key_type, value_type, entries, flags) \
	struct { \
		int (*type)[kind]; \
		int (*max_entries)[entries]; \
		int (*map_flags)[flags]; \
		typeof(key_type) *key; \
		typeof(value_type) *value; \
	} name SEC(".maps")
#define HASH(name, key_type, value_type, entries) MAP(name, MAP_HASH, key_type, value_type, entries, NO_PREALLOC)
#define TASK_STORAGE(name, value_type) MAP(name, MAP_TASK_STORAGE, int, value_type, 0, NO_PREALLOC)
#define RINGBUF(name, bytes) \
	struct { \
		int (*type)[MAP_RINGBUF]; \
		int (*max_entries)[bytes]; \
	} name SEC(".maps")
/* Keeps the BTF of a structure that Python reads and no map names, so that a test can compare the two. */
#define SHARED(type) const struct type *const type##_is_shared __attribute__((used, section(".rodata.shared")))
/* Constants that Python fills in before the load. */
#define SETTINGS(name) const volatile name SEC(".rodata.settings")

#define HELPER(number, result, name, ...) \
	static result (*const name)(__VA_ARGS__) __attribute__((unused)) = (void *)number

struct file;
struct socket;
struct task_struct;
HELPER(1, void *, bpf_map_lookup_elem, void *map, const void *key);
HELPER(2, long, bpf_map_update_elem, void *map, const void *key, const void *value, u64 flags);
HELPER(3, long, bpf_map_delete_elem, void *map, const void *key);
HELPER(5, u64, bpf_ktime_get_ns, void);
HELPER(7, u32, bpf_get_prandom_u32, void);
HELPER(26, long, bpf_skb_load_bytes, const void *packet, u32 offset, void *to, u32 size);
HELPER(107, void *, bpf_sk_storage_get, void *map, void *socket, void *initial, u64 flags);
HELPER(112, long, bpf_probe_read_user, void *to, u32 size, const void *from);
HELPER(113, long, bpf_probe_read_kernel, void *to, u32 size, const void *from);
HELPER(114, long, bpf_probe_read_user_str, void *to, u32 size, const void *from);
HELPER(115, long, bpf_probe_read_kernel_str, void *to, u32 size, const void *from);
HELPER(127, long, bpf_seq_write, void *output, const void *data, u32 size);
HELPER(130, long, bpf_ringbuf_output, void *ring, void *data, u64 size, u64 flags);
HELPER(156, void *, bpf_task_storage_get, void *map, struct task_struct *task, void *initial, u64 flags);
HELPER(158, struct task_struct *, bpf_get_current_task_btf, void);
HELPER(162, struct socket *, bpf_sock_from_file, struct file *file);
HELPER(164, long, bpf_for_each_map_elem, void *map, void *callback, void *context, u64 flags);

#define COUNTER(name) MAP(name, MAP_ARRAY, u32, u64, 1, 0)

/* Returns what the counter stood at before. */
INLINE u64 increment(void *counter)
{
	u32 only = 0;
	u64 *count = bpf_map_lookup_elem(counter, &only);

	return count ? __sync_fetch_and_add(count, 1) : 0;
}

/* CO-RE: answered by the running kernel's BTF at load. */
#define FIELD_OFFSET(type, field) __builtin_preserve_field_info(((type *)0)->field, 0)
#define FIELD_EXISTS(type, field) __builtin_preserve_field_info(((type *)0)->field, 2)
#define ENUM_VALUE(type, name) __builtin_preserve_enum_value(*(type *)name, 1)

/* Reads a member through a pointer whose type the verifier does not know. Zero if that faults. */
#define READ(member) \
	({ \
		typeof(member) value_; \
		bpf_probe_read_kernel(&value_, sizeof(value_), &(member)); \
		value_; \
	})

/*
 * From Linux 6.2 a pointer can be given its type, and LOAD is then one instruction where READ is a call.
 * Every probe is compiled both ways, and the loader takes the quicker one where the kernel accepts it.
 */
#if CASTS
extern void *bpf_rdonly_cast(const void *pointer, u32 type_id) __attribute__((section(".ksyms")));
#define TYPED(type, pointer) ((type *)bpf_rdonly_cast(pointer, __builtin_btf_type_id(*(type *)0, 1)))
#define LOAD(member) (member)
#else
#define TYPED(type, pointer) ((type *)(pointer))
#define LOAD(member) READ(member)
#endif
#define CONTAINER_OF(pointer, type, member) TYPED(type, (void *)(pointer) - FIELD_OFFSET(type, member))

/* Whether `text`, which must be aligned to 8 bytes, starts with the first `size` bytes of a literal. */
#define MATCHES(text, literal, size) \
	({ \
		bool same_ = true; \
		_Pragma("unroll") for (u32 at_ = 0; at_ < (size); at_ += 8) { \
			u64 word_ = 0, mask_ = 0; \
			_Pragma("unroll") for (u32 byte_ = 0; byte_ < 8; byte_++) if (at_ + byte_ < (size)) { \
				word_ |= (u64)(literal)[at_ + byte_] << 8 * byte_; \
				mask_ |= 0xffULL << 8 * byte_; \
			} \
			same_ = same_ && (*(const u64 *)((text) + at_) & mask_) == word_; \
		} \
		same_; \
	})
#define EQUALS(text, literal) MATCHES(text, literal, sizeof(literal))
#define STARTS_WITH(text, literal) MATCHES(text, literal, sizeof(literal) - 1)

/* Sixteen bytes hold a command name, and every other name that the probes compare. */
struct word {
	char text[16];
} __attribute__((aligned(8)));
