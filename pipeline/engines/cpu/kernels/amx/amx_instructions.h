/* The instructions of Intel's Advanced Matrix Extensions (AMX).
 *
 * There are eight tile registers, numbered by constants from 0 to 7. As configured here, each is
 * 16 rows of 64 bytes, and a load or a store always touches all of them: nothing can be masked.
 * tests/amx_model.h defines the same names in plain C.
 */
#ifndef AMX_INSTRUCTIONS_H
#define AMX_INSTRUCTIONS_H

#include "kiln.h"

#if MAY_HAVE_AMX_TILE

/* Asks Linux to save the tiles of this process, and returns whether it will. That covers all
 * threads and survives a fork. It refuses if a thread's signal stack has no room for them. */
static inline int amx_request(void) {
    enum { ARCH_PRCTL = 158, ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    int64_t status = ARCH_PRCTL;
    __asm__ volatile("syscall"
                     : "+a"(status)
                     : "D"((int64_t)ARCH_REQ_XCOMP_PERM), "S"((int64_t)XFEATURE_XTILEDATA)
                     : "rcx", "r11", "memory");
    return status == 0;
}

/* Opens each work item, since threads have their own configuration and other libraries change it.
 * It takes 90 to 170 ns on Emerald Rapids, and clears the tiles. */
static inline void amx_begin(void) {
    static const _Alignas(64) struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t bytes[16];
        uint8_t rows[16];
    } shapes = {1, .bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

/* Closes it. Tiles left in use slow every context switch, and keep the core from deep sleep. */
static inline void amx_end(void) { __asm__ volatile("tilerelease"); }

#define amx_zero(t) __asm__ volatile("tilezero %%tmm%c0" : : "i"(t))

/* `stride` is in bytes, from row to row. A streamed tile is not kept in the first-level cache. */
#define amx_load(t, from, stride) AMX_MOVE("tileloadd (%1,%2), %%tmm%c0", t, from, stride)
#define amx_stream(t, from, stride) AMX_MOVE("tileloaddt1 (%1,%2), %%tmm%c0", t, from, stride)
#define amx_store(t, to, stride) AMX_MOVE("tilestored %%tmm%c0, (%1,%2)", t, to, stride)
#define AMX_MOVE(text, t, at, stride) \
    __asm__ volatile(text : : "i"(t), "r"((const void *)(at)), "r"((int64_t)(stride)) : "memory")

/* sums[m][n] += left[m][k] * right[k / G][n][k % G], where G elements fill four bytes. The three
 * tiles must differ. With bfloat16, sums are floats, and subnormal operands, products and sums
 * count as zero whatever the thread's mode. With bytes, sums are int32 and `right` is signed. */
#define amx_dot_bf16(sums, left, right) AMX_DOT("tdpbf16ps", sums, left, right)
#define amx_dot_bytes(sums, left, right) AMX_DOT("tdpbusd", sums, left, right)
#define AMX_DOT(name, sums, left, right) \
    __asm__ volatile(name " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(sums), "i"(left), "i"(right))

#endif
#endif
