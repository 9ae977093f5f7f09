/*
 * One handler for a system call, behind either of two attachments (kernel/syscalls.py chooses):
 * fentry or fexit on the call's own wrapper, or a tail call from the tracepoints in dispatch.bpf.c.
 * Both pass the caller's registers and, on the way out, the result.
 */
#pragma once
#include "kernel.h"

/* In the order of kernel/syscalls.py. A call's second handler lies SLOTS further on. */
enum {
	NO_SLOT,
	SLOT_openat,
	SLOT_fsync,
	SLOT_fdatasync,
	SLOT_getdents64,
	SLOT_pwrite64,
	SLOT_getdents,
	SLOT_open,
	SLOT_openat2,
	SLOTS
};
MAP(on_enter, MAP_PROG_ARRAY, u32, u32, SLOTS, 0);
MAP(on_exit, MAP_PROG_ARRAY, u32, u32, 2 * SLOTS, 0);

#if defined(TARGET_x86_64)
#define IS_32_BIT(task) ((task)->thread_info.status & 0x2 /* TS_COMPAT */)
#define CALL_NUMBER(registers) ((u32)(registers)->orig_ax)
#define ARGUMENT_1(task, registers) (IS_32_BIT(task) ? LOADED((registers)->bx) : LOADED((registers)->di))
#define ARGUMENT_2(task, registers) (IS_32_BIT(task) ? (u32)LOADED((registers)->cx) : LOADED((registers)->si))
#elif defined(TARGET_aarch64)
#define IS_32_BIT(task) ((task)->thread_info.flags & 1 << 22 /* TIF_32BIT */)
#define CALL_NUMBER(registers) ((u32)(registers)->syscallno)
#define ARGUMENT_1(task, registers) ((registers)->orig_x0)
#define ARGUMENT_2(task, registers) ((registers)->regs[1])
#endif

/* Keeps the compiler from merging two loads into one at a computed offset, which the verifier refuses. */
#define LOADED(member) \
	({ \
		u64 loaded_ = (member); \
		OPAQUE(loaded_); \
		loaded_; \
	})

/*
 * A tail call (helper 12). Where its slot is a constant, the kernel makes it a direct jump, which is spared the
 * defences against branch speculation. From C, the compiler would merge several into one with a variable slot.
 */
#define JUMP(context, handlers, slot) \
	asm volatile("r1 = %0; r2 = %1; r3 = %2; call 12" \
		     : \
		     : "r"(context), "r"(handlers), "i"(slot) \
		     : "r0", "r1", "r2", "r3", "r4", "r5")

#define PROGRAM(section, name, body) \
	SEC(section) int name(u64 *context) \
	{ \
		struct pt_regs *registers = (void *)context[0]; \
		body; \
		return 0; \
	}

/* void handler(struct pt_regs *) */
#define ON_ENTER(call, handler) \
	PROGRAM("fentry", fin64_##call, handler(registers)) \
	PROGRAM("fentry", fin32_##call, handler(registers)) \
	PROGRAM("tp_btf/sys_enter", tin_##call, handler(registers))

#define EXIT_PROGRAMS(call, handler, then) \
	PROGRAM("fexit", fout64_##call, handler(registers, context[1])) \
	PROGRAM("fexit", fout32_##call, handler(registers, context[1])) \
	PROGRAM("tp_btf/sys_exit", tout_##call, handler(registers, context[1]); then)

/* void handler(struct pt_regs *, long result) */
#define ON_EXIT(call, handler) EXIT_PROGRAMS(call, handler, )
/* For a call that a probe loaded later may want too. */
#define ON_SHARED_EXIT(call, handler) EXIT_PROGRAMS(call, handler, JUMP(context, &on_exit, SLOTS + SLOT_##call))
