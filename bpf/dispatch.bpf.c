/* Where fentry is refused, these two programs are all that an unrelated system call pays for. */
#include "syscall.h"

/* For each call's number, the slot of its handler in a native and in a 32-bit task. kernel/syscalls.py fills it. */
#define NUMBERS 512
struct route {
	u8 native, compat;
};
volatile struct {
	struct route on_enter[NUMBERS], on_exit[NUMBERS];
} routes SEC(".data.routes");

INLINE void dispatch(void *context, void *handlers, volatile struct route *table, u64 number)
{
	if (number >= NUMBERS)
		return;
	u8 native = table[number].native, compat = table[number].compat;
	if (!(native | compat))
		return;
	u8 wanted = IS_32_BIT(bpf_get_current_task_btf()) ? compat : native;
#pragma unroll
	for (u32 slot = 1; slot < SLOTS; slot++)
		if (wanted == slot)
			JUMP(context, handlers, slot);
}

PROGRAM("tp_btf/sys_enter", dispatch_enter, (void)registers; dispatch(context, &on_enter, routes.on_enter, context[1]))
PROGRAM("tp_btf/sys_exit", dispatch_exit, dispatch(context, &on_exit, routes.on_exit, CALL_NUMBER(registers)))
