/* amx_instructions.h in plain C, for any x86 CPU. It is included first, and so takes its place.
 *
 * Its order of summation gave the bits of an Emerald Rapids Xeon, subnormal sums included. It traps
 * where that CPU would: without permission, without a configuration, or on a tile named twice.
 */
#define AMX_INSTRUCTIONS_H

#undef HAS_AMX_TILE
#undef HAS_AMX_BF16
#undef HAS_AMX_INT8
#define HAS_AMX_TILE 1
#define HAS_AMX_BF16 1
#define HAS_AMX_INT8 1

#define MODEL_SHARED __attribute__((weak, visibility("default")))
#define MODEL_FUNCTION static __attribute__((noinline, unused))
#define MODEL_ROWS(row) for (int row = 0; row < 16; row++)

typedef float model_floats __attribute__((ext_vector_type(16)));
typedef int model_ints __attribute__((ext_vector_type(16)));
typedef struct {
    int rows[8][16][16], configured;
} model_unit;

/* What tests set, and what they read. */
MODEL_SHARED int amx_model_refuses, amx_model_errs;
MODEL_SHARED int amx_model_requests, amx_model_products;

__attribute__((weak)) _Thread_local model_unit amx_model_unit;

MODEL_FUNCTION int amx_request(void) {
    __atomic_add_fetch(&amx_model_requests, 1, __ATOMIC_SEQ_CST);
    return !amx_model_refuses;
}

MODEL_FUNCTION void amx_begin(void) {
    if (!amx_model_requests || amx_model_refuses) __builtin_trap();
    amx_model_unit = (model_unit){.configured = 1};
}

MODEL_FUNCTION void amx_end(void) { amx_model_unit.configured = 0; }

static inline int (*model_tile(int t))[16] {
    if (!amx_model_unit.configured || t < 0 || t > 7) __builtin_trap();
    return amx_model_unit.rows[t];
}

MODEL_FUNCTION void amx_zero(int t) { __builtin_memset(model_tile(t), 0, 1024); }

MODEL_FUNCTION void amx_load(int t, const void *from, long stride) {
    int (*tile)[16] = model_tile(t);
    MODEL_ROWS(r) __builtin_memcpy(tile[r], (const char *)from + r * stride, 64);
}

#define amx_stream amx_load

MODEL_FUNCTION void amx_store(int t, void *to, long stride) {
    int (*tile)[16] = model_tile(t);
    MODEL_ROWS(r) __builtin_memcpy((char *)to + r * stride, tile[r], 64);
}

static inline model_ints model_row(const int *row) {
    model_ints x;
    __builtin_memcpy(&x, row, 64);
    return x;
}

static inline void model_count(int sums, int left, int right) {
    if (sums == left || sums == right || left == right) __builtin_trap();
    __atomic_add_fetch(&amx_model_products, 1, __ATOMIC_RELAXED);
    model_tile(sums)[3][5] ^= amx_model_errs << 30;
}

/* Even and odd steps are summed apart, from zero, and only then added to the accumulator. */
MODEL_FUNCTION void model_dot_bf16(int (*c)[16], int (*a)[16], int (*b)[16]) {
    for (int top = 0; top < 16; top += 4) {
        model_floats even[4] = {0}, odd[4] = {0};
        MODEL_ROWS(k) {
            model_ints y = model_row(b[k]);
            _Pragma("unroll") for (int m = 0; m < 4; m++) {
                model_ints x = a[top + m][k];
                even[m] = __builtin_elementwise_fma((model_floats)(x << 16),
                                                    (model_floats)(y << 16), even[m]);
                odd[m] = __builtin_elementwise_fma((model_floats)(x & -65536),
                                                   (model_floats)(y & -65536), odd[m]);
            }
        }
        _Pragma("unroll") for (int m = 0; m < 4; m++) {
            model_floats sum = (model_floats)model_row(c[top + m]) + (even[m] + odd[m]);
            __builtin_memcpy(c[top + m], &sum, 64);
        }
    }
}

MODEL_FUNCTION void amx_dot_bf16(int sums, int left, int right) {
    enum { NEAREST_WITHOUT_SUBNORMALS = 0x9FC0 };
    unsigned mode = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(NEAREST_WITHOUT_SUBNORMALS);
    model_dot_bf16(model_tile(sums), model_tile(left), model_tile(right));
    __builtin_ia32_ldmxcsr(mode);
    model_count(sums, left, right);
}

MODEL_FUNCTION void model_dot_bytes(int sums, int left, int right) {
    int (*c)[16] = model_tile(sums), (*a)[16] = model_tile(left), (*b)[16] = model_tile(right);
    MODEL_ROWS(m) {
        model_ints sum = model_row(c[m]);
        MODEL_ROWS(k) {
            _Pragma("unroll") for (int up = 0; up < 32; up += 8)
                sum += (a[m][k] << up >> 24 & 255) * (model_row(b[k]) << up >> 24);
        }
        __builtin_memcpy(c[m], &sum, 64);
    }
    model_count(sums, left, right);
}

#define amx_dot_bytes(sums, left, right) model_dot_bytes(sums, left, right)
