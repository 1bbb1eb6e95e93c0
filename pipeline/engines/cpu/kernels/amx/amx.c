#include "amx.h"
#include "traits.h"

#if MAY_HAVE_AMX_TILE

char *getenv(const char *);

enum { SIDE = 2 * AMX_ROWS };

static int user_refuses(void) {
    const char *value = getenv(NO_AMX_VARIABLE);
    return value && value[0] && !(value[0] == '0' && !value[1]);
}

/* Small integers, whose products every type sums exactly. No two rows or columns are alike. */
static int left_at(int row, int step) { return (row * 7 + step * 3) % 101; }
static int right_at(int step, int column) { return (step * 5 + column * 11) % 103 - 51; }

static void put(char *to, int64_t index, int value, int bytes) {
    if (bytes == 1) to[index] = value;
    else ((uint16_t *)to)[index] = __builtin_bit_cast(uint32_t, (float)value) >> 16;
}

/* Compares one step of a block with ordinary arithmetic, for elements of one or two bytes. */
__attribute__((minsize)) static int multiplies_correctly(int bytes) {
    _Alignas(KILN_ALIGNMENT) char left[2 * AMX_TILE_BYTES], right[2 * AMX_TILE_BYTES];
    _Alignas(KILN_ALIGNMENT) union { float real; int32_t whole; } sums[SIDE * SIDE];
    const int depth = AMX_ROW_BYTES / bytes, group = 4 / bytes;
    for (int i = 0; i < SIDE; i++) {
        for (int k = 0; k < depth; k++) {
            int line = i / AMX_ROWS * AMX_ROWS + k / group;
            put(left, i * depth + k, left_at(i, k), bytes);
            put(right, line * depth + i % AMX_ROWS * group + k % group, right_at(k, i), bytes);
        }
    }
    amx_begin();
    amx_zero_block();
    if (bytes == 1) amx_step_block(amx_dot_bytes, amx_load, left, AMX_ROW_BYTES, right);
    else amx_step_block(amx_dot_bf16, amx_stream, left, AMX_ROW_BYTES, right);
    amx_move_block(amx_store, sums, SIDE);
    amx_end();
    for (int at = 0; at < SIDE * SIDE; at++) {
        int sum = 0;
        for (int k = 0; k < depth; k++) sum += left_at(at / SIDE, k) * right_at(k, at % SIDE);
        if (bytes == 1 ? sums[at].whole != sum : sums[at].real != sum) return 0;
    }
    return 1;
}

int kiln_amx_usable(void) {
    enum { UNKNOWN, USABLE, UNUSABLE };
    static int32_t verdict;
    int32_t known = __atomic_load_n(&verdict, __ATOMIC_ACQUIRE);
    if (known != UNKNOWN) return known == USABLE;
    int usable = HAS_AMX_TILE && HAS_AMX_BF16 && HAS_AMX_INT8 && !user_refuses() &&
                 amx_request() && multiplies_correctly(2) && multiplies_correctly(1);
    /* Threads may race to here. The first verdict stands, and no lock can be lost in a fork. */
    __atomic_compare_exchange_n(&verdict, &known, usable ? USABLE : UNUSABLE, 0, __ATOMIC_ACQ_REL,
                                __ATOMIC_ACQUIRE);
    return __atomic_load_n(&verdict, __ATOMIC_ACQUIRE) == USABLE;
}

#endif
