/* The tile unit. Code for it stands under `#if MAY_HAVE_AMX_TILE`, and runs like this:
 *
 *     if (the product is large enough && kiln_amx_usable()) {
 *         in each work item: amx_begin(); ...; amx_end();
 *     } else {
 *         the same in vectors, at least as accurately
 *     }
 */
#pragma once

#include "amx_instructions.h"
#include "kiln.h"

enum { AMX_ROWS = 16, AMX_ROW_BYTES = 64, AMX_TILE_BYTES = 1024 };

#if MAY_HAVE_AMX_TILE

/* Whether the CPU has the unit, the user and the system allow it, and it passes a test. Ask only
 * when about to use it: the system's permission makes every signal frame of the process larger. */
int kiln_amx_usable(void);

/* A block of 32 x 32 sums lives in tiles 0 to 3, so that each operand that is loaded serves twice.
 * Tiles 4 and 5 hold its upper and lower rows, and 6 and 7 its left and right columns. */
#define amx_zero_block() do { amx_zero(0); amx_zero(1); amx_zero(2); amx_zero(3); } while (0)

/* `move` is amx_load or amx_store, and `stride` is in sums. */
#define amx_move_block(move, sums, stride)                                   \
    do {                                                                     \
        move(0, (sums), (stride) * 4);                                       \
        move(1, (sums) + AMX_ROWS, (stride) * 4);                            \
        move(2, (sums) + AMX_ROWS * (stride), (stride) * 4);                 \
        move(3, (sums) + AMX_ROWS * (stride) + AMX_ROWS, (stride) * 4);      \
    } while (0)

/* One step of a block. `rows` is 32 rows `stride` bytes apart, which `load` reads, and `columns`
 * is two dense tiles. Tiles are not renamed, so each load comes just before its first use. */
#define amx_step_block(dot, load, rows, stride, columns)                          \
    do {                                                                          \
        load(4, (rows), (stride));                                                \
        amx_load(6, (columns), AMX_ROW_BYTES);                                    \
        dot(0, 4, 6);                                                             \
        amx_load(7, (const char *)(columns) + AMX_TILE_BYTES, AMX_ROW_BYTES);     \
        dot(1, 4, 7);                                                             \
        load(5, (const char *)(rows) + AMX_ROWS * (stride), (stride));            \
        dot(2, 5, 6);                                                             \
        dot(3, 5, 7);                                                             \
    } while (0)

#else

static inline int kiln_amx_usable(void) { return 0; }
static inline void amx_begin(void) {}
static inline void amx_end(void) {}

#endif
