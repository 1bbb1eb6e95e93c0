#include "lifting.h"

#include "float_mode.h"

#define SAMPLED_RUNS 8
#define ITEM_FLOATS 4096 /* They stay in the first-level cache until their epilogue. */

KILN_INLINE int is_empty(const kiln_view *view) {
    for (int64_t axis = 0; axis < view->rank; axis++)
        if (!view->axes[axis].count) return 1;
    return !view->run || !*view->first;
}

KILN_INLINE int_vector is_finite(vector x) {
    return (int_vector)vector_abs(x) < (int_vector)vector_splat(KILN_INFINITY);
}

int kiln_needed_lift(const kiln_view *view) {
    if (is_empty(view)) return 0;
    const int32_t bound = __builtin_bit_cast(int32_t, power_of_two(-TINY_POWER));
    const float *last = 0;
    int_vector tiny = 0;
    for (int64_t sample = 0; sample < SAMPLED_RUNS; sample++) {
        const float *run = *view->first;
        KILN_SCALAR for (const kiln_extent *e = view->axes; e < view->axes + view->rank; e++)
            run += e->count * (2 * sample + 1) / (2 * SAMPLED_RUNS) * e->stride;
        for (int64_t at = 0; run != last && at < view->run; at += LANES) {
            int_vector size = (int_vector)vector_abs(vector_load_first(run + at, view->run - at));
            tiny |= (size > 0) & (size < bound);
        }
        last = run;
    }
    return vector_any(tiny) ? LIFT : 0;
}

/* ---- Operands ---- */

/* All the memory from a view's lowest element to its highest, so that its strides still hold. */
typedef struct {
    const float *from;
    float *to;
    int64_t floats;
    int lift, *overflowed;
} span;

static span span_of(const kiln_view *view, int *overflowed) {
    if (!view->lift || is_empty(view)) return (span){0};
    span s = {*view->first, .floats = view->run, view->lift, overflowed};
    for (const kiln_extent *e = view->axes; e < view->axes + view->rank; e++) {
        int64_t reach = (e->count - 1) * e->stride;
        s.from += kiln_min(reach, 0), s.floats += kiln_max(reach, -reach);
    }
    return s;
}

static void lift_item(const void *arguments, int64_t item, int32_t thread) {
    const span s = *(const span *)arguments;
    int_vector overflows = 0;
    for (int64_t at = item * ITEM_FLOATS; at < kiln_min(s.floats, (item + 1) * ITEM_FLOATS);
         at += LANES) {
        vector x = vector_load_first(s.from + at, s.floats - at), lifted = vector_lift(x, s.lift);
        overflows |= is_finite(x) & ~is_finite(lifted);
        vector_store(s.to + at, lifted);
    }
    if (vector_any(overflows)) __atomic_store_n(s.overflowed, 1, __ATOMIC_RELAXED);
}

static kiln_status lift_operands(const kiln_context *context, const kiln_view *views,
                                 int *overflowed) {
    span spans[MOST_LIFTED];
    int64_t floats = 0;
    for (int i = 0; i < MOST_LIFTED; i++) {
        spans[i] = span_of(&views[i], overflowed);
        floats += kiln_round_up(spans[i].floats, LANES);
    }
    float *copy = kiln_scratch(context, floats * sizeof(float));
    if (!copy) return KILN_OUT_OF_MEMORY;
    for (int i = 0; i < MOST_LIFTED; i++) {
        span *s = &spans[i];
        if (!s->floats) continue;
        s->to = copy, copy += kiln_round_up(s->floats, LANES);
        kiln_parallel_for(context, lift_item, s, kiln_divide_up(s->floats, ITEM_FLOATS));
        *views[i].first = s->to + (*views[i].first - s->from);
    }
    return KILN_OK;
}

/* ---- Results ---- */

typedef struct {
    const kiln_lifted_call *call;
    int64_t item_rows, parts; /* The result's innermost axis is cut into `parts` items. */
    int *overflowed;
} lowering;

/* Adding the least normal number leaves a subnormal's bits, rounded, in the low bits of the sum. */
KILN_INLINE vector vector_lower(vector x, int lift) {
    const vector least = power_of_two(lift - 126), size = vector_abs(x);
    int_vector sign = (int_vector)x ^ (int_vector)size;
    vector subnormal = (vector)((int_vector)(size + least) - (int_vector)least);
    vector normal = vector_max(least, size) * power_of_two(-lift);
    return (vector)(sign | (int_vector)vector_select(size < least, subnormal, normal));
}

static void lower_item(const void *arguments, int64_t item, int32_t thread) {
    const lowering *l = arguments;
    const kiln_view view = l->call->result;
    const int64_t row = item % l->parts * l->item_rows, stride = view.axes[0].stride;
    const int64_t rows = kiln_min(l->item_rows, view.axes[0].count - row);
    float *block = (float *)*view.first + row * stride;
    int64_t rest = item / l->parts;
    for (int64_t axis = 1; axis < view.rank; rest /= view.axes[axis++].count)
        block += rest % view.axes[axis].count * view.axes[axis].stride;
    int_vector finite = -1;
    for (int64_t r = 0; r < rows; r++) {
        for (int64_t at = 0; at < view.run; at += LANES) {
            vector x = vector_load_first(block + r * stride + at, view.run - at);
            finite &= is_finite(x);
            vector_store_first(block + r * stride + at, vector_lower(x, view.lift), view.run - at);
        }
    }
    if (vector_any(~finite)) __atomic_store_n(l->overflowed, 1, __ATOMIC_RELAXED);
    kiln_epilogue_apply(&l->call->epilogue, block, stride, row, 0, rows, view.run);
}

static void lower_result(const kiln_context *context, const kiln_lifted_call *call,
                         int *overflowed) {
    const kiln_view *view = &call->result;
    lowering l = {call, kiln_divide_up(ITEM_FLOATS, view->run), .overflowed = overflowed};
    int64_t items = l.parts = kiln_divide_up(view->axes[0].count, l.item_rows);
    for (int64_t axis = 1; axis < view->rank; axis++) items *= view->axes[axis].count;
    kiln_parallel_for(context, lower_item, &l, items);
}

kiln_status kiln_run_lifted(const kiln_context *context, const kiln_lifted_call *call) {
    if (is_empty(&call->result)) return KILN_OK;
    int overflowed = 0;
    kiln_status status = lift_operands(context, call->operands, &overflowed);
    if (status) return status;
    if (!overflowed) {
        kiln_context inner = kiln_inner_context(context);
        uint64_t flushed = start_flushing(FLUSH_RESULTS);
        status = call->kernel(&inner, call->lifted);
        stop_flushing(flushed);
        if (status) return status;
        lower_result(context, call, &overflowed);
    }
    return overflowed ? call->kernel(context, call->plain) : KILN_OK;
}
