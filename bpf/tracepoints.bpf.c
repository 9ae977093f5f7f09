/*
 * For --hooks=tracepoint. Every system call pays for each program on these two tracepoints, however soon it returns.
 * So only these two are attached, and they pass the few calls that matter on to the probes' own programs.
 */
#include "handlers.h"
#include "proc_opens.h"
#include "syncs.h"

MAP(exit_handlers, MAP_PROG_ARRAY, u32, u32, HANDLERS, 0);

INLINE void pass_entry(void *context, struct pt_regs *registers)
{
	if (is_sync(registers)) {
		/* The first passes it on to the second. */
		bpf_tail_call(context, &entry_handlers, FSYNC_HANDLER);
		bpf_tail_call(context, &entry_handlers, AGENTWORK_HANDLER);
	} else if (is_listing(registers)) {
		bpf_tail_call(context, &entry_handlers, PROCSCAN_HANDLER);
	}
}

INLINE void pass_exit(void *context, struct pt_regs *registers)
{
	if (is_sync(registers) || IS_CALL(pwrite64))
		bpf_tail_call(context, &exit_handlers, FSYNC_HANDLER);
	else if (is_open(registers))
		bpf_tail_call(context, &exit_handlers, PROCSCAN_HANDLER);
}

AT_EVERY_ENTRY(pass_entry(context, registers))
AT_EVERY_EXIT(pass_exit(context, registers))
