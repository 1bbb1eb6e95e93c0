#include "bf16_block.h"

#if MAY_HAVE_BF16
#include "bf16_arm.h"
#else
#include "bf16_avx512.h"
#endif
#if MAY_HAVE_AMX_TILE
#include "bf16_amx.h"
#endif

void kiln_bf16_multiply(const bf16_block *block, int on_tiles) {
#if MAY_HAVE_AMX_TILE
    if (on_tiles) return multiply_on_tiles(block);
#endif
    multiply_on_vectors(block);
}
