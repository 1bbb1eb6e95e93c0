#include "bf16_finish.h"
#include "wide.h"

#define EACH_HALF(i) KILN_UNROLL for (int i = 0; i < 2; i++)

/* One pass over the sums: to = activation(sums * scales + bias + residual), where the activation
 * is a gate or else a clamp. Null stands for none. */
typedef struct {
    void *to;
    const void *residual;
    int64_t to_stride, residual_stride;
    int64_t to_lead, residual_lead; /* From an element to the one to prefetch. */
    const float *scales, *bias;
    const bf16_gate *gate;
    kiln_bounds bounds;
    int is_narrow, residual_is_narrow;
} pass;

/* What a pass's loops are specialised for. */
typedef struct {
    int is_narrow, is_gated, adds;
} variant;

KILN_INLINE vector gated(const bf16_gate *gate, vector x) {
#if MAY_HAVE_AVX512F
    const vector t = vector_min(gate->width * (GATE_PIECES - 1), vector_abs(x));
    const vector piece = t * (1 / gate->width) + ROUNDING_SHIFT;
    vector terms[3];
    KILN_UNROLL for (int i = 0; i < 3; i++) {
        terms[i] = __builtin_ia32_vpermi2varps512(vector_load(gate->terms[i]), (int_vector)piece,
                                                  vector_load(gate->terms[i] + LANES));
    }
    return vector_max(0, x) - t * ((terms[2] * t + terms[1]) * t + terms[0]);
#else
    __builtin_unreachable();
#endif
}

KILN_INLINE void prefetch_doubled(const char *at, int narrow) {
    __builtin_prefetch(at, 0, 2);
    if (!narrow) __builtin_prefetch(at + sizeof(vector), 0, 2);
}

/* Goes down `count` columns, from `column` of the block on. */
KILN_INLINE void pass_down(pass p, variant v, const bf16_sums *s, int64_t column, int64_t count) {
    const doubled scales = p.scales ? doubled_load(p.scales + column, count) : 1.0f;
    const doubled bias = p.bias ? doubled_load(p.bias + column, count) : 0.0f;
    const bf16_gate gate = v.is_gated ? *p.gate : (bf16_gate){0};
    const int64_t stride = s->stride;
    const char *residual = element_at(p.residual, p.residual_is_narrow, column);
    const float *from = s->data + column;
    char *to = element_at(p.to, v.is_narrow, column);
    _Pragma("nounroll") for (int64_t rows = s->rows; rows > 0; rows--, from += stride) {
        doubled_halves x = {doubled_load(from, count) * scales + bias};
        if (v.adds) {
            const int narrow = p.residual_is_narrow;
            x.whole += load_widened(residual, narrow, count);
            prefetch_doubled(element_at(residual, narrow, p.residual_lead), narrow);
            residual = element_at(residual, narrow, p.residual_stride);
        }
        EACH_HALF(i) {
            x.halves[i] = v.is_gated ? gated(&gate, x.halves[i])
                                     : vector_clamp(x.halves[i], p.bounds.low, p.bounds.high);
        }
        store_as(to, v.is_narrow, x.whole, count);
        prefetch_doubled(element_at(to, v.is_narrow, p.to_lead), v.is_narrow);
        to = element_at(to, v.is_narrow, p.to_stride);
    }
}

KILN_INLINE void pass_across(const pass *p, variant v, const bf16_sums *s) {
    int64_t column = 0;
    for (; column + BF16_LANES <= s->columns; column += BF16_LANES)
        pass_down(*p, v, s, column, BF16_LANES);
    if (column < s->columns) pass_down(*p, v, s, column, s->columns % BF16_LANES);
}

static void run_pass(const pass *p, const bf16_sums *s) {
#define CASE(n) case n: return pass_across(p, (variant){n & 1, n >> 1 & 1, n >> 2}, s)
    switch (!!p->is_narrow | !!p->gate << 1 | !!p->residual << 2) {
        CASE(0); CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6); CASE(7);
    }
#undef CASE
}

/* Any other activation takes the block as one run, with no gaps between its rows. */
static void finish_in_three_passes(const kiln_epilogue *e, pass last, const bf16_sums *s) {
    _Alignas(wide) float run[BF16_MOST_SUMS];
    const int64_t count = s->rows * s->columns;
    pass first = last;
    first.to = run, first.to_stride = s->columns, first.to_lead = first.is_narrow = 0;
    last.scales = last.bias = 0;
    (e->residual_is_late ? &first : &last)->residual = 0;
    wide_store(run + (count - 1 & -WIDE_LANES), 0);
    run_pass(&first, s);
    kiln_activate(e, run, kiln_round_up(count, WIDE_LANES));
    bf16_sums activated = *s;
    activated.data = run, activated.stride = s->columns;
    run_pass(&last, &activated);
}

void kiln_bf16_finish(const bf16_result *r, const bf16_sums *s) {
    const kiln_epilogue *e = &r->epilogue;
    const int64_t in_residual = s->row * e->residual_stride + s->column;
    pass p = {
        .to = element_at(r->data, r->is_narrow, s->row * r->stride + s->column),
        .residual = e->residual ? element_at(e->residual, r->residual_is_narrow, in_residual) : 0,
        .to_stride = r->stride,
        .residual_stride = e->residual_stride,
        .to_lead = s->rows_to_next * r->stride + s->columns_to_next,
        .residual_lead = s->rows_to_next * e->residual_stride + s->columns_to_next,
        .scales = r->scales ? r->scales + s->column : 0,
        .bias = e->bias ? e->bias + s->column : 0,
        .gate = r->gate,
        .bounds = {-KILN_INFINITY, KILN_INFINITY},
        .is_narrow = r->is_narrow,
        .residual_is_narrow = r->residual_is_narrow,
    };
    if (epilogue_is_light(e)) p.bounds = epilogue_bounds(e);
    else if (!r->gate) return finish_in_three_passes(e, p, s);
    run_pass(&p, s);
}
