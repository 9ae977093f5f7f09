/* What counts as a sync, and the call by which Nomad writes its database. */
#pragma once
#include "syscall.h"

#define CALL_fsync CALL(74, 118, 82, 118)
#define CALL_fdatasync CALL(75, 148, 83, 148)
#define CALL_pwrite64 CALL(18, 181, 68, 181)

INLINE bool is_sync(struct pt_regs *registers)
{
	return IS_CALL(fsync) || IS_CALL(fdatasync);
}
