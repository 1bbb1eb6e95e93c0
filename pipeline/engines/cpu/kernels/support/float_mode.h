/* A thread's floating-point mode: its rounding, its handling of subnormals, and its traps. */
#pragma once

#include "kiln.h"

#ifdef __x86_64__

/* MXCSR. The code uses no x87 instruction. */
#define IEEE_FLOAT_MODE 0x1F80
#define FLUSH_RESULTS 0x8000
#define FLUSH_OPERANDS 0x0040

static inline uint64_t get_float_mode(void) { return __builtin_ia32_stmxcsr(); }
static inline void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }

#else

/* FPCR. Arm's cores take no longer over subnormals, so nothing is flushed. */
#define IEEE_FLOAT_MODE 0
#define FLUSH_RESULTS 0
#define FLUSH_OPERANDS 0

static inline uint64_t get_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

/* A write drains the pipeline, and is seldom needed. */
static inline void set_float_mode(uint64_t mode) {
    if (mode != get_float_mode()) __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

#endif

/* Takes subnormals as zero, where the caller has shown that no result depends on them. Returns
 * what `stop_flushing` needs. */
static inline uint64_t start_flushing(uint64_t what) {
    uint64_t mode = get_float_mode();
    set_float_mode(mode | what);
    return what & ~mode;
}

static inline void stop_flushing(uint64_t started) { set_float_mode(get_float_mode() & ~started); }
