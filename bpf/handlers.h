/* The programs to which tracepoints.bpf.c passes a system call. kernel/loader.py puts them in. */
#pragma once
#include "abi.h"

enum handler { FSYNC_HANDLER, PROCSCAN_HANDLER, AGENTWORK_HANDLER, HANDLERS };
MAP(entry_handlers, MAP_PROG_ARRAY, u32, u32, HANDLERS, 0);

/* Returns only if there is no such program. */
HELPER(12, long, bpf_tail_call, void *context, void *programs, u32 index);
