/*
 * Two ways to watch a system call. With fentry, a program sits on the call's own function, and no other call
 * pays. Without it there are only the two tracepoints that every call passes. kernel/loader.py tells the two
 * kinds apart by their sections. A body has `context`, the caller's `registers` and, at an exit, the `result`.
 */
#pragma once
#include "kernel.h"

HELPER(175, struct pt_regs *, bpf_task_pt_regs, struct task_struct *task);

#if defined(TARGET_x86_64)
#define CALL(x86_64, i386, arm64, arm) x86_64, i386
#define IS_32_BIT(task) ((task)->thread_info.status & 0x2 /* TS_COMPAT */)
#define CALL_NUMBER(registers) ((u32)(registers)->orig_ax)
#define ARGUMENT_1(task, registers) (IS_32_BIT(task) ? LOADED((registers)->bx) : LOADED((registers)->di))
#define ARGUMENT_2(task, registers) (IS_32_BIT(task) ? (u32)LOADED((registers)->cx) : LOADED((registers)->si))
#define NATIVE_FUNCTION(call) "__x64_sys_" #call
#define ON_FUNCTIONS(side, call, body) \
	PROGRAM(#side "/" NATIVE_FUNCTION(call), side##_##call, body) \
	PROGRAM(#side "/__ia32_sys_" #call, side##32_##call, body)
#elif defined(TARGET_aarch64)
#define CALL(x86_64, i386, arm64, arm) arm64, arm
#define IS_32_BIT(task) ((task)->thread_info.flags & 1 << 22 /* TIF_32BIT */)
#define CALL_NUMBER(registers) ((u32)(registers)->syscallno)
#define ARGUMENT_1(task, registers) ((registers)->orig_x0)
#define ARGUMENT_2(task, registers) ((registers)->regs[1])
#define NATIVE_FUNCTION(call) "__arm64_sys_" #call
#define ON_FUNCTIONS(side, call, body) PROGRAM(#side "/" NATIVE_FUNCTION(call), side##_##call, body)
#endif

/* Keeps the compiler from merging two loads into one at a computed offset, which the verifier refuses. */
#define LOADED(member) \
	({ \
		u64 loaded_ = (member); \
		OPAQUE(loaded_); \
		loaded_; \
	})

/* For a call that an architecture lacks. The kernel itself marks "in no call" with -1. */
#define NO_NUMBER 0xffff

INLINE bool is_call(struct pt_regs *registers, u32 native, u32 compat)
{
	u32 number = CALL_NUMBER(registers);

	if (number != native && number != compat)
		return false;
	return number == (IS_32_BIT(bpf_get_current_task_btf()) ? compat : native);
}
/* A probe gives the numbers of its own calls, as in `#define CALL_fsync CALL(74, 118, 82, 118)`. */
#define IS_CALL(call) is_call(registers, CALL_##call)

/* For a hook deeper in the kernel. NULL in the kernel's and io_uring's threads, which make no calls. */
INLINE struct pt_regs *callers_registers(void)
{
	struct task_struct *task = bpf_get_current_task_btf();

	return task->flags & (PF_KTHREAD | 0x10 /* PF_IO_WORKER */) ? NULL : bpf_task_pt_regs(task);
}

INLINE struct file *file_argument(struct pt_regs *registers)
{
	struct task_struct *task = bpf_get_current_task_btf();

	return file_of(task, ARGUMENT_1(task, registers));
}

#define PROGRAM(section, name, body) \
	SEC(section) int name(u64 *context) \
	{ \
		struct pt_regs *registers __attribute__((unused)) = (void *)context[0]; \
		body; \
		return 0; \
	}
#define WITH_RESULT(body) \
	long result __attribute__((unused)) = context[1]; \
	body

#define AT_ENTRY(call, body) ON_FUNCTIONS(fentry, call, body)
#define AT_EXIT(call, body) ON_FUNCTIONS(fexit, call, WITH_RESULT(body))
#define AT_EVERY_ENTRY(body) PROGRAM("tp_btf/sys_enter", every_entry, body)
#define AT_EVERY_EXIT(body) PROGRAM("tp_btf/sys_exit", every_exit, WITH_RESULT(body))
