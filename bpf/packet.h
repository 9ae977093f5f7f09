/* Where a packet's TCP payload lies. A cgroup_skb program sees the packet from its IP header on. */
#pragma once
#include "abi.h"

/* Stable views that the kernel offers to socket programs. */
struct bpf_sock {
	u32 unread_before_ports[11];
	u32 src_port; /* in the host's byte order, unlike the next */
	u16 dst_port, padding;
	u32 unread_before_state[5];
	u32 state;
};
struct __sk_buff {
	u32 len;
	u32 unread_before_data[18];
	u32 data, data_end;
	u32 unread_before_sk[21];
	struct bpf_sock *sk;
};

enum { IPPROTO_HOPOPTS = 0, IPPROTO_TCP = 6, IPPROTO_ROUTING = 43, IPPROTO_DSTOPTS = 60 };
enum { TCP_SYN = 0x02, TCP_RST = 0x04 };
#define IPV6_HEADER_SIZE 40
#define TCP_HEADER_SIZE 20
#define MAX_IPV6_EXTENSIONS 3

struct segment {
	u32 sequence; /* of the first payload byte */
	u32 acknowledged;
	u32 offset, size;
};

/* TCP has the headers in the packet's linear part in both directions; only the payload needs a helper. */
INLINE bool read_segment(struct segment *segment, struct __sk_buff *packet)
{
	u8 *start = (void *)(long)packet->data, *end = (void *)(long)packet->data_end;
	u64 offset;
	u8 protocol;

	if (start + 20 > end)
		return false;
	if (start[0] >> 4 == 4) {
		offset = (start[0] & 0xf) * 4;
		protocol = start[9];
	} else {
		offset = IPV6_HEADER_SIZE;
		protocol = start[6];
#pragma unroll
		for (int count = 0; count < MAX_IPV6_EXTENSIONS; count++) {
			u8 *extension = start + offset;

			if (protocol != IPPROTO_HOPOPTS && protocol != IPPROTO_ROUTING && protocol != IPPROTO_DSTOPTS)
				break;
			OPAQUE(extension);
			if (extension + 2 > end)
				return false;
			protocol = extension[0];
			offset += (extension[1] + 1) * 8;
		}
	}
	u8 *tcp = start + offset;
	OPAQUE(tcp);
	if (protocol != IPPROTO_TCP || tcp + TCP_HEADER_SIZE > end)
		return false;
	segment->sequence = __builtin_bswap32(*(u32 *)(tcp + 4));
	segment->acknowledged = __builtin_bswap32(*(u32 *)(tcp + 8));
	segment->offset = offset + (tcp[12] >> 4) * 4;
	segment->size = packet->len - segment->offset;
	return segment->offset <= packet->len && !(tcp[13] & (TCP_RST | TCP_SYN));
}
