/* A connection that may lead to Consul, and the evidence that it does. Nothing counts without that evidence. */
#pragma once
enum { REQUESTS, NANOSECONDS, RESPONSE_BYTES };
enum { REQUEST_BYTES, CONNECTIONS_OPENED };
enum { TLS_EXCHANGES, REFUSALS };
#define COLUMNS 3
#define MAX_ROWS 32768
#include "counts.h"
#include "ports.h"
#include "scanner.h"
#include "socket.h"

struct settings {
	u64 duration_bounds[DURATION_BOUNDS];
	u32 ports_given; /* then whatever answers at the watched ports is Consul, and nothing else is */
};
SETTINGS(struct settings settings);

/* A row's detail for the columns TLS_EXCHANGES and REFUSALS. */
#define NO_ROUTE (1 << 29)

struct endpoint {
	struct address address;
	u32 network; /* 0 in a destination */
	u32 port;
};

/* How a process that Python has found to be Consul is watched. */
enum vantage {
	IN_ITS_CGROUP,
	AT_CALLERS, /* its cgroup is out of our reach */
	AS_RELAY, /* not Consul, but Docker's proxy in front of it */
};
HASH(consuls, u32, u32, 256);

/* One of Consul's listening sockets. */
struct listener {
	u64 cgroup;
	u32 pid;
	u8 vantage;
	bool is_api;
};
HASH(listeners, struct endpoint, struct listener, 1024);

/* An address that callers have reached on one of Consul's usual ports. */
struct destination {
	u64 last_used;
	u32 strange_requests;
	bool is_api;
	bool is_local; /* the other end was found on this host */
	bool is_tls;
};
MAP(destinations, MAP_LRU_HASH, struct endpoint, struct destination, 1024, 0);
/* After so many, a destination is not worth watching every packet for. */
#define MAX_STRANGE_REQUESTS 8

enum stage {
	IGNORED, /* still connecting, closing, or counted at the other end */
	OPEN,
	ABANDONED, /* by the caller, while Consul holds on */
};

/* What Python counts at each reading. */
struct standing {
	struct endpoint server; /* a listener at Consul's end, else a destination */
	struct address source; /* the caller's, as Consul sees it */
	u32 caller; /* 0 if it is not on this host */
	u8 stage;
	bool at_consul, at_relay, is_api;
};
SHARED(standing);

enum phase {
	IDLE, /* the caller's next byte may start a request */
	REQUEST_LINE,
	REQUEST_BODY, /* an agent's, in which ids may still come */
	WAITING,
};

struct tls {
	bool in_use, multiplexed;
	bool asked; /* and Consul has not answered since */
	bool begun, may_be_preface;
};

struct progress {
	u64 caller_socket; /* at Consul's end */
	u64 opened_at; /* 0 if that was not seen */
	u64 asked_at, first_byte_at;
	u64 held_bytes; /* sent, and not yet known to be whose or for which route */
	struct handshake handshake;
	u32 charged; /* the caller, or the agent acting for one allocation */
	u32 phase;
	u32 request; /* the facts of the last request line */
	u32 sent, received; /* the caller's sequence numbers after the highest bytes seen */
	u32 request_sequence, status_sequence; /* of the next byte that the scanner needs */
	u16 dialled_port;
	bool deaf; /* nothing more is counted here: the caller has closed, or the other end counts */
	bool seen, missed; /* a packet was; some were not */
	bool rejected; /* Consul answers an error without reading the body, so more of it may follow */
	bool told_off; /* the last reply looked like the one with which Consul turns a caller away */
	struct tls tls;
	struct scanner scanner;
};

struct connection {
	struct standing standing;
	struct progress progress;
};
/* By the socket's address. A local connection has an entry for each end. */
HASH(connections, u64, struct connection, 65536);
COUNTER(lost_sockets);
/* Connections that carried something before the packet programs were in place. */
COUNTER(lost_consul_packets);

INLINE bool is_counted(struct connection *connection)
{
	return connection->standing.is_api && connection->standing.caller;
}

INLINE struct row *row_for(struct connection *connection, u32 owner, u32 detail)
{
	return is_counted(connection) ? row_of(owner, detail) : NULL;
}

INLINE void report_missed(struct connection *connection)
{
	if (connection->progress.missed && is_counted(connection)) {
		connection->progress.missed = false;
		increment(&lost_consul_packets);
	}
}

/* From here on the connection counts. */
INLINE void admit(struct connection *connection)
{
	if (connection->standing.is_api)
		return;
	connection->standing.is_api = true;
	if (!connection->standing.caller)
		return;
	mark_port(connection->progress.dialled_port, DIALLED);
	if (connection->progress.opened_at)
		add(row_of(connection->standing.caller, 0), CONNECTIONS_OPENED, 1);
	report_missed(connection);
}

enum evidence { STRANGE_BYTES, TLS_RECORD, HTTP_REQUEST, CONSUL_REQUEST };

/*
 * One of Consul's own listeners is its API once it gets HTTP or TLS. Another host's must be asked for one of
 * Consul's routes, or be called over TLS by a Nomad agent, which has no other business at those ports.
 */
VERIFIED_ALONE int weigh(struct connection *connection, u32 evidence)
{
	if (!connection)
		return 0;
	struct endpoint server = connection->standing.server;

	if (connection->standing.at_consul) {
		struct listener *listener = bpf_map_lookup_elem(&listeners, &server);

		if (listener && (listener->is_api || evidence != STRANGE_BYTES)) {
			listener->is_api = true;
			admit(connection);
		}
		return 0;
	}
	struct destination *destination = bpf_map_lookup_elem(&destinations, &server);
	if (!destination || destination->is_local)
		return 0;
	bool by_agent = ROLE_OF(connection->standing.caller) == AGENT;
	if (destination->is_api || evidence == CONSUL_REQUEST || (evidence == TLS_RECORD && by_agent)) {
		destination->is_api = true;
		destination->is_tls |= evidence == TLS_RECORD;
		admit(connection);
	} else {
		destination->strange_requests++;
	}
	return 0;
}

INLINE void weigh_if_in_doubt(struct connection *connection, enum evidence evidence)
{
	if (!connection->standing.is_api)
		weigh(connection, evidence);
}
