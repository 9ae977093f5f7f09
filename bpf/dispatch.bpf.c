/* Where fentry is refused, these two programs are all that an unrelated system call pays for. */
#include "syscall.h"

PROGRAM("tp_btf/sys_enter", dispatch_enter, (void)registers; call_handler(context, &on_enter, context[1], 0))
PROGRAM("tp_btf/sys_exit", dispatch_exit, call_handler(context, &on_exit, CALL_NUMBER(registers), 0))
