/* How the bfloat16 kernels share their work out. */
#pragma once

#include "bf16_block.h"
#include "float_mode.h"

/* Starts each thread's scratch. Neighbouring items often need the same operand laid out, and a
 * thread mostly gets neighbours, so it notes the number of the one that it holds. */
typedef struct {
    _Alignas(KILN_ALIGNMENT) int64_t held;
} bf16_workspace;

/* Tells whether the operand is there already. If not, the caller must lay it out now. */
KILN_INLINE int bf16_holds(bf16_workspace *own, int64_t number) {
    int64_t before = own->held;
    own->held = number;
    return before == number;
}

typedef struct {
    char *memory; /* Null if it has run out. */
    int64_t thread_bytes;
} bf16_scratch;

KILN_INLINE void *bf16_workspace_of(bf16_scratch scratch, int32_t thread) {
    return scratch.memory + thread * scratch.thread_bytes;
}

/* `thread_bytes` is whole cache lines. */
KILN_INLINE bf16_scratch bf16_scratch_for(const kiln_context *context, int64_t thread_bytes) {
    bf16_scratch scratch = {kiln_scratch(context, context->threads * thread_bytes), thread_bytes};
    for (int32_t thread = 0; scratch.memory && thread < context->threads; thread++)
        ((bf16_workspace *)bf16_workspace_of(scratch, thread))->held = -1;
    return scratch;
}

/* Returns how many bands to cut `rows` into, so that the threads get equal shares. They share a
 * lone band if it has enough strips, though each must then lay all of it out. */
KILN_INLINE int64_t bf16_share_bands(int64_t least, int64_t strips, int64_t rows, int64_t threads) {
    if (least >= 4 * threads || (least == 1 && strips >= 2 * threads)) return least;
    return kiln_min(kiln_round_up(least, threads), kiln_divide_up(rows, BF16_PANEL));
}

/* x86's products take subnormals as zero. So does the work around them, which they would slow. */
KILN_INLINE void bf16_parallel_for(const kiln_context *context, kiln_work *work,
                                   const void *arguments, int64_t count) {
    uint64_t started = start_flushing(FLUSH_OPERANDS | FLUSH_RESULTS);
    kiln_parallel_for(context, work, arguments, count);
    stop_flushing(started);
}
