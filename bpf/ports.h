/* What is known of each TCP port, so that a socket which has nothing to do with Consul costs one load. */
#pragma once
#include "abi.h"

enum {
	WATCHED = 1, /* Consul's usual ports, or those of --consul.port */
	NOT_API = 2, /* its usual ports for RPC, gossip, gRPC and DNS */
	LISTENED = 4, /* a Consul on this host has listened there */
	DIALLED = 8, /* a caller has reached Consul's API by it, perhaps through NAT */
};

struct ports {
	u8 flags[1 << 16];
};
MAP(consul_ports, MAP_ARRAY, u32, struct ports, 1, 0);

INLINE u8 *flags_of(u32 port)
{
	u32 only = 0;
	struct ports *ports = bpf_map_lookup_elem(&consul_ports, &only);

	OPAQUE(port);
	return ports ? &ports->flags[port & 0xffff] : NULL;
}

INLINE u8 port_flags(u32 port)
{
	u8 *flags = flags_of(port);

	return flags ? *flags : 0;
}

INLINE void mark_port(u32 port, u8 flag)
{
	u8 *flags = flags_of(port);

	if (flags && !(*flags & flag))
		*flags |= flag;
}

INLINE bool may_be_consuls(u32 local_port, u32 peer_port)
{
	return port_flags(local_port) & LISTENED || port_flags(peer_port) & (WATCHED | LISTENED);
}
