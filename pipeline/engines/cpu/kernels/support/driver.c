#include "driver.h"

#include "float_mode.h"
#include "system.h"

#define TOO_LARGE ((int64_t)1 << 46)

/* Under so many instructions (about 2 us, vectorised), sharing a loop costs more than it saves. */
#define WORK_PER_ITEM 32768
#define ITEMS_PER_THREAD 4

static void *allocate(const kiln_frame *frame, int32_t slot, int64_t bytes) {
    if (bytes >= TOO_LARGE) return 0;
    return frame->context->services->allocate(frame->context, slot, bytes > 0 ? bytes : 1);
}

static kiln_status open_frame(kiln_frame *frame, int64_t sizes, int64_t pointers, int64_t cells) {
    int64_t bytes = sizes * sizeof(int64_t) + pointers * sizeof(char *) + cells * sizeof(kiln_cell);
    if (!bytes) return KILN_OK;
    frame->d = allocate(frame, KILN_FRAME_SLOT, bytes);
    if (!frame->d) return KILN_OUT_OF_MEMORY;
    frame->p = (char **)(frame->d + sizes);
    frame->cells = (kiln_cell *)(frame->p + pointers);
    for (int64_t n = 0; n < cells; n++) frame->cells[n] = (kiln_cell){0};
    return KILN_OK;
}

kiln_status kiln_run(kiln_frame *frame, kiln_stream *model, int64_t sizes, int64_t pointers,
                     int64_t cells) {
    KILN_TRY(open_frame(frame, sizes, pointers, cells));
    int64_t interval = frame->context->poll_nanoseconds;
    int64_t next_poll = read_clock(CLOCK_MONOTONIC_COARSE) + interval;
    frame->next_poll = interval ? &next_poll : 0;
    uint64_t callers_mode = get_float_mode();
    set_float_mode(IEEE_FLOAT_MODE);
    kiln_status status = model(frame);
    set_float_mode(callers_mode);
    return status;
}

kiln_status kiln_poll(const kiln_frame *frame) {
    if (!frame->next_poll || read_clock(CLOCK_MONOTONIC_COARSE) < *frame->next_poll) return KILN_OK;
    const kiln_context *context = frame->context;
    KILN_TRY(context->services->poll(context));
    *frame->next_poll = read_clock(CLOCK_MONOTONIC_COARSE) + context->poll_nanoseconds;
    return KILN_OK;
}

kiln_status kiln_start_task(const kiln_frame *frame, int64_t task) {
    KILN_TRY(kiln_poll(frame));
    const kiln_context *context = frame->context;
    if (context->profile) context->profile[2 * task] = context->services->clock();
    return KILN_OK;
}

void kiln_end_task(const kiln_frame *frame, int64_t task) {
    const kiln_context *context = frame->context;
    if (!context->profile) return;
    int64_t *span = context->profile + 2 * task;
    span[1] = context->services->clock();
    if (!context->tallies) return;
    kiln_tally *tally = &context->tallies[task];
    if (!tally->executions++) tally->first_start = span[0];
    tally->nanoseconds += span[1] - span[0];
}

typedef struct {
    kiln_loop *loop;
    void *const *pointers;
    const int64_t *sizes;
    int64_t count, step;
} shared_loop;

static void run_share(const void *arguments, int64_t item, int32_t thread) {
    const shared_loop *shared = arguments;
    int64_t begin = item * shared->step, end = begin + shared->step;
    shared->loop(shared->pointers, shared->sizes, begin, end < shared->count ? end : shared->count);
}

void kiln_run_loop(const kiln_frame *frame, kiln_loop *loop, void *const *pointers,
                   const int64_t *sizes, int64_t count, int64_t work) {
    if (count <= 0 || work == 0) return;
    int64_t threads = frame->context->threads, items = work / WORK_PER_ITEM;
    if (threads == 1 || count == 1 || items < 2) return loop(pointers, sizes, 0, count);
    if (items > threads * ITEMS_PER_THREAD) items = threads * ITEMS_PER_THREAD;
    shared_loop shared = {loop, pointers, sizes, count, (count + items - 1) / items};
    kiln_parallel_for(frame->context, run_share, &shared, (count + shared.step - 1) / shared.step);
}

typedef struct {
    const kiln_frame *frame;
    kiln_stream *const *streams;
    kiln_status *statuses;
} stream_fork;

static void run_stream(const void *arguments, int64_t item, int32_t thread) {
    const stream_fork *fork = arguments;
    kiln_frame frame = *fork->frame;
    kiln_context context = *frame.context;
    context.threads = 1;
    context.scratch_slot = item;
    frame.context = &context;
    frame.next_poll = 0; /* Streams are short, and only the caller's thread gets signals. */
    fork->statuses[item] = fork->streams[item](&frame);
}

kiln_status kiln_run_streams(const kiln_frame *frame, kiln_stream *const *streams, int64_t count) {
    /* Where most threads would be left idle, they do better to share each task. */
    if (frame->context->threads == 1 || frame->context->threads > 4 * count) {
        for (int64_t n = 0; n < count; n++) KILN_TRY(streams[n](frame));
        return KILN_OK;
    }
    kiln_status statuses[KILN_MAX_STREAMS];
    kiln_parallel_for(frame->context, run_stream, &(stream_fork){frame, streams, statuses}, count);
    for (int64_t n = 0; n < count; n++) KILN_TRY(statuses[n]);
    return KILN_OK;
}

int64_t kiln_bytes(int64_t element, int64_t rank, const int64_t *shape) {
    int64_t bytes = element;
    for (int64_t axis = 0; axis < rank; axis++) {
        if (shape[axis] <= 0) return 0;
        if (__builtin_mul_overflow(bytes, shape[axis], &bytes) || bytes > TOO_LARGE)
            bytes = TOO_LARGE;
    }
    return bytes;
}

kiln_status kiln_allocate(const kiln_frame *frame, int32_t slot, int64_t bytes, int64_t pointer) {
    frame->p[pointer] = allocate(frame, slot, bytes);
    return frame->p[pointer] ? KILN_OK : KILN_OUT_OF_MEMORY;
}

kiln_status kiln_place(const kiln_frame *frame, int32_t slot, const int32_t *plan, int64_t blocks) {
    /* The pointer registers hold offsets until the arena's address is known. */
    int64_t *offsets = (int64_t *)frame->p, total = 0;
    const int32_t *entry = plan;
    for (int64_t n = 0; n < blocks; n++, entry += 3 + 2 * entry[2]) {
        int64_t offset = 0;
        for (const int32_t *below = entry + 3; below < entry + 3 + 2 * entry[2]; below += 2) {
            int64_t end = offsets[below[0]] + frame->d[below[1]];
            if (end > offset) offset = end;
        }
        offsets[entry[0]] = offset = (offset + KILN_ALIGNMENT - 1) & -KILN_ALIGNMENT;
        if (offset + frame->d[entry[1]] > total) total = offset + frame->d[entry[1]];
        if (total >= TOO_LARGE) return KILN_OUT_OF_MEMORY;
    }
    char *arena = allocate(frame, slot, total);
    if (!arena) return KILN_OUT_OF_MEMORY;
    for (; blocks--; plan += 3 + 2 * plan[2]) frame->p[plan[0]] = arena + offsets[plan[0]];
    return KILN_OK;
}

kiln_status kiln_output(const kiln_frame *frame, int32_t index, int64_t element, int64_t rank,
                        const int64_t *shape, int64_t pointer) {
    if (kiln_bytes(element, rank, shape) >= TOO_LARGE) return KILN_OUT_OF_MEMORY;
    frame->p[pointer] = frame->context->services->output(frame->context, index, shape);
    return frame->p[pointer] ? KILN_OK : KILN_OUT_OF_MEMORY;
}

void kiln_clear(kiln_cell *cell) {
    for (int64_t axis = 0; axis < KILN_MAX_RANK; axis++) cell->shape[axis] = 0;
}

static char *turn_over(const kiln_frame *frame, kiln_cell *cell, int32_t slot, int64_t bytes) {
    cell->turn ^= 1;
    cell->capacity = bytes;
    return cell->data = allocate(frame, slot + cell->turn, bytes);
}

kiln_status kiln_put(const kiln_frame *frame, kiln_cell *cell, int32_t slot, int64_t element,
                     int64_t rank, const int64_t *shape, int64_t pointer) {
    for (int64_t axis = 0; axis < rank; axis++) cell->shape[axis] = shape[axis];
    frame->p[pointer] = turn_over(frame, cell, slot, kiln_bytes(element, rank, shape));
    return cell->data ? KILN_OK : KILN_OUT_OF_MEMORY;
}

kiln_status kiln_append(const kiln_frame *frame, kiln_cell *cell, int32_t slot, int64_t element,
                        int64_t rank, const int64_t *shape, int64_t pointer, kiln_status mismatch) {
    for (int64_t axis = 0; axis < rank; axis++) {
        if (cell->shape[0] && cell->shape[axis + 1] != shape[axis]) return mismatch;
        cell->shape[axis + 1] = shape[axis];
    }
    int64_t row = kiln_bytes(element, rank, shape), used = cell->shape[0]++ * row;
    if (!cell->data || used + row > cell->capacity) {
        const char *rows = cell->data;
        if (!turn_over(frame, cell, slot, 2 * used + row)) return KILN_OUT_OF_MEMORY;
        if (used) __builtin_memcpy(cell->data, rows, used);
    }
    frame->p[pointer] = cell->data + used;
    return KILN_OK;
}
