#include "bf16_finish.h"
#include "wide.h"

/* One pass over the sums: to = clamp(sums * scales + bias + residual). Null stands for none. */
typedef struct {
    void *to;
    const void *residual;
    int64_t to_stride, residual_stride, lead;
    const float *scales, *bias;
    int is_narrow, residual_is_narrow, clamps;
    kiln_bounds bounds;
} pass;

KILN_INLINE doubled doubled_clamp(doubled x, kiln_bounds bounds) {
    doubled_halves both = {x};
    KILN_UNROLL for (int i = 0; i < 2; i++)
        both.halves[i] = vector_clamp(both.halves[i], bounds.low, bounds.high);
    return both.whole;
}

KILN_INLINE void prefetch_doubled(const char *at, int narrow) {
    __builtin_prefetch(at, 0, 2);
    if (!narrow) __builtin_prefetch(at + sizeof(vector), 0, 2);
}

/* Goes down `count` columns, from `column` of the block on. */
KILN_INLINE void pass_down(pass p, int narrow, const bf16_sums *s, int64_t column, int64_t count) {
    const doubled scales = p.scales ? doubled_load(p.scales + column, count) : 1.0f;
    const doubled bias = p.bias ? doubled_load(p.bias + column, count) : 0.0f;
    const int64_t to_bytes = p.to_stride * element_bytes(narrow), stride = s->stride;
    const int64_t residual_bytes = p.residual_stride * element_bytes(p.residual_is_narrow);
    const char *residual = element_at(p.residual, p.residual_is_narrow, column);
    const float *from = s->data + column;
    char *to = element_at(p.to, narrow, column);
    _Pragma("nounroll") for (int64_t rows = s->rows; rows > 0; rows--) {
        doubled x = doubled_load(from, count) * scales + bias;
        if (p.residual) {
            x += load_widened(residual, p.residual_is_narrow, count);
            if (p.lead) prefetch_doubled(residual + p.lead * residual_bytes, p.residual_is_narrow);
        }
        store_as(to, narrow, p.clamps ? doubled_clamp(x, p.bounds) : x, count);
        if (p.lead) prefetch_doubled(to + p.lead * to_bytes, narrow);
        from += stride, to += to_bytes, residual += residual_bytes;
    }
}

KILN_INLINE void pass_across(pass p, int narrow, const bf16_sums *s) {
    int64_t column = 0;
    for (; column + BF16_LANES <= s->columns; column += BF16_LANES)
        pass_down(p, narrow, s, column, BF16_LANES);
    if (column < s->columns) pass_down(p, narrow, s, column, s->columns % BF16_LANES);
}

static void run_pass(const pass *p, const bf16_sums *s) {
    if (p->is_narrow) pass_across(*p, 1, s);
    else pass_across(*p, 0, s);
}

void kiln_bf16_finish(const bf16_result *result, const bf16_sums *s) {
    const kiln_epilogue *e = &result->epilogue;
    const int64_t in_residual = s->row * e->residual_stride + s->column;
    pass last = {
        .to = element_at(result->data, result->is_narrow, s->row * result->stride + s->column),
        .residual = e->residual ? element_at(e->residual, result->residual_is_narrow, in_residual) : 0,
        .to_stride = result->stride,
        .residual_stride = e->residual_stride,
        .lead = s->lead,
        .scales = result->scales ? result->scales + s->column : 0,
        .bias = e->bias ? e->bias + s->column : 0,
        .is_narrow = result->is_narrow,
        .residual_is_narrow = result->residual_is_narrow,
    };
    if (epilogue_is_light(e)) {
        last.clamps = e->activation != KILN_IDENTITY, last.bounds = epilogue_bounds(e);
        return run_pass(&last, s);
    }
    /* A heavy activation takes the block as one run, with no gaps between its rows. */
    _Alignas(wide) float run[BF16_MOST_SUMS];
    const int64_t count = s->rows * s->columns;
    pass first = last;
    first.to = run, first.to_stride = s->columns, first.is_narrow = first.lead = 0;
    last.scales = last.bias = 0;
    (e->residual_is_late ? &first : &last)->residual = 0;
    wide_store(run + (count - 1 & -WIDE_LANES), 0);
    run_pass(&first, s);
    kiln_activate(e, run, kiln_round_up(count, WIDE_LANES));
    bf16_sums activated = *s;
    activated.data = run, activated.stride = s->columns;
    run_pass(&last, &activated);
}
