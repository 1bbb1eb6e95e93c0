/* What the generated driver calls: its registers, memory plans, cells and parallel loops. */
#pragma once

#include "kiln.h"

#define KILN_TRY(call)                      \
    do {                                    \
        kiln_status status_ = (call);       \
        if (status_ != KILN_OK) return status_; \
    } while (0)

/* Slots below the frame's are the streams' scratch memory, for kernels nested up to three deep. */
enum { KILN_FRAME_SLOT = 3 * KILN_MAX_STREAMS, KILN_FIRST_FREE_SLOT };

/* A tensor that control flow hands on. It takes turns between two slots. */
typedef struct {
    char *data;
    int64_t turn, capacity;
    int64_t shape[KILN_MAX_RANK];
} kiln_cell;

/* The state of one run. */
typedef struct {
    const kiln_context *context;
    const char *weights;
    const int64_t *dimensions;
    const void *const *inputs;
    void *const *outputs;
    int64_t *d; /* Sizes. */
    char **p;   /* Addresses that are found at run time. */
    kiln_cell *cells;
    int64_t *next_poll; /* A time, or null if nobody is to be polled. */
} kiln_frame;

typedef kiln_status kiln_stream(const kiln_frame *);

/* Iterations `begin` to `end` of a generated loop. */
typedef void kiln_loop(void *const *pointers, const int64_t *sizes, int64_t begin, int64_t end);

/* Completes a frame that has its entry point's arguments, and runs the whole model in it. */
kiln_status kiln_run(kiln_frame *, kiln_stream *model, int64_t sizes, int64_t pointers,
                     int64_t cells);

/* Fails if the host wants the run to end. Cheap enough for every task and every turn of a loop. */
kiln_status kiln_poll(const kiln_frame *);

/* These note the time in the profile, if there is one. The first also polls. */
kiln_status kiln_start_task(const kiln_frame *, int64_t task);
void kiln_end_task(const kiln_frame *, int64_t task);

/* Runs a loop, on several threads if `work`, in instructions, is enough to gain by it. */
void kiln_run_loop(const kiln_frame *, kiln_loop *, void *const *pointers, const int64_t *sizes,
                   int64_t count, int64_t work);

/* Runs at most KILN_MAX_STREAMS streams side by side, each on one thread. */
kiln_status kiln_run_streams(const kiln_frame *, kiln_stream *const *streams, int64_t count);

/* A tensor's bytes. It saturates at a size that no allocation can meet, and never wraps. */
int64_t kiln_bytes(int64_t element, int64_t rank, const int64_t *shape);

kiln_status kiln_allocate(const kiln_frame *, int32_t slot, int64_t bytes, int64_t pointer);

/* Lays blocks out in one allocation. Each block's entry in `plan` is its pointer register, its
 * size register, a count, and that many pairs of the same for the blocks that it must lie above. */
kiln_status kiln_place(const kiln_frame *, int32_t slot, const int32_t *plan, int64_t blocks);

kiln_status kiln_output(const kiln_frame *, int32_t index, int64_t element, int64_t rank,
                        const int64_t *shape, int64_t pointer);

void kiln_clear(kiln_cell *);

/* Each sets a pointer register to where the tensor is to be written. They use two slots. */
kiln_status kiln_put(const kiln_frame *, kiln_cell *, int32_t slot, int64_t element, int64_t rank,
                     const int64_t *shape, int64_t pointer);
/* Returns `mismatch` if the row's shape differs from that of the rows before it. */
kiln_status kiln_append(const kiln_frame *, kiln_cell *, int32_t slot, int64_t element,
                        int64_t rank, const int64_t *shape, int64_t pointer, kiln_status mismatch);
