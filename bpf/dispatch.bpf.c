/* Where fentry is refused, these two programs are all that an unrelated system call pays for. */
#include "syscall.h"

/* The numbers that may have a handler, for a task of either word size. */
struct settings {
	bool watched[CALLS];
};
SETTINGS(struct settings settings);

INLINE void dispatch(void *context, void *handlers, u64 number)
{
	if (number < CALLS && settings.watched[number])
		call_handler(context, handlers, number, 0);
}

PROGRAM("tp_btf/sys_enter", dispatch_enter, (void)registers; dispatch(context, &on_enter, context[1]))
PROGRAM("tp_btf/sys_exit", dispatch_exit, dispatch(context, &on_exit, CALL_NUMBER(registers)))
