/* The state table for HTTP that Python builds from the route list; see signals/consul_grammar.py. */
#pragma once
#include "abi.h"

#define BYTE_CLASSES 64
#define STATES 1024

/* A step holds the next state's place in the table, capture bits below it, and facts learnt above. */
#define STATE_MASK ((STATES - 1) * BYTE_CLASSES)
#define FACT_SHIFT 16
enum { FINISHED = 0, REQUEST_START = BYTE_CLASSES, STATUS_START = 2 * BYTE_CLASSES };
/* The facts of a request line. Route 0 is `opaque`, and those below FIRST_API_ROUTE could be any web server's. */
#define ROUTE_MASK 0x7f
#define FIRST_API_ROUTE 3
#define METHOD_MASK 0x780
#define BLOCKING 0x800
#define MAY_HAVE_BODY 0x1000
/* Set by a whole request line, or by a final status code. */
#define LINE_COMPLETE 0x8000

struct grammar {
	u8 classes[256];
	u32 steps[STATES * BYTE_CLASSES];
};
const volatile struct grammar grammar SEC(".rodata.grammar");

/* `state` must have passed through STATE_MASK. */
INLINE u32 step_from(u64 state, u8 byte)
{
	u64 class = grammar.classes[byte] & (BYTE_CLASSES - 1);

	/* The compiler would turn the sum into an `or`, whose bounds Linux 6.1 cannot follow. */
	OPAQUE(class);
	return grammar.steps[state + class];
}
