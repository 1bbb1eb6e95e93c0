/* The native interface of a .kiln file.
 *
 * This is part of the file format. Code from any release may meet services from any other, so
 * the structures only ever grow at their ends. A run writes no global: all that it writes lies in
 * its outputs or its workspace.
 */
#ifndef KILN_H
#define KILN_H

/* The code is freestanding, so the integer types come from the compiler. */
typedef __INT8_TYPE__ int8_t;
typedef __INT16_TYPE__ int16_t;
typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;
typedef __UINT8_TYPE__ uint8_t;
typedef __UINT16_TYPE__ uint16_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;

#define KILN_EXPORT __attribute__((visibility("default")))
#define KILN_SERVICES_VERSION 2
#define KILN_ALIGNMENT 64

/* A positive status n stands for the gear's n-th fault message, counted from 1. */
typedef int32_t kiln_status;
enum { KILN_OK = 0, KILN_OUT_OF_MEMORY = -1, KILN_FRAMEWORK_FAILED = -2, KILN_INTERRUPTED = -3 };

typedef struct kiln_context kiln_context;

/* One item of a parallel loop. `thread` is below the context's `threads`, and no two items
 * that run at once share it. */
typedef void kiln_work(const void *arguments, int64_t item, int32_t thread);

/* A dense row-major array. Its type and rank are in the description. */
typedef struct {
    void *data;
    int64_t *shape;
} kiln_tensor;

typedef struct {
    int64_t version;

    /* Runs items 0 to count - 1 and returns when all are done. Each thread starts on its own
     * contiguous share, so loops that split alike find their data in the same core's cache.
     * Items may run in any order, even all on one thread, so none may wait for another. A loop
     * started from inside an item runs on that item's thread, with `thread` 0. */
    void (*parallel_for)(const kiln_context *, kiln_work *, const void *arguments, int64_t count);

    /* Returns the workspace's block number `slot`, aligned and at least `bytes` long, or null.
     * The block stays for later runs. Growing it moves it and loses its contents. */
    void *(*allocate)(const kiln_context *, int32_t slot, int64_t bytes);

    /* Returns memory for a model output whose shape is not a constant, or null. */
    void *(*output)(const kiln_context *, int32_t index, const int64_t *shape);

    /* Runs a framework function. Both arrays have an entry per port; those of opaque ports are
     * not touched. It fills each output's `shape`, and points `data` at memory that stays until
     * the next framework call of this run. */
    kiln_status (*framework)(const kiln_context *, int32_t function, const kiln_tensor *inputs,
                             kiln_tensor *outputs);

    /* Monotonic nanoseconds. */
    int64_t (*clock)(void);

    /* Since version 2. Asks the host whether the run may go on. */
    kiln_status (*poll)(const kiln_context *);
} kiln_services;

/* What a task adds up to in one run. Inside a loop it is executed many times. */
typedef struct {
    int64_t first_start, nanoseconds, executions;
} kiln_tally;

struct kiln_context {
    const kiln_services *services;
    void *workspace; /* Belongs to the services, and to one run at a time. */
    int32_t threads;
    int32_t scratch_slot; /* Callers pass 0. */
    int64_t *profile;     /* Null, or a start and an end time for each task's last execution. */

    /* Since version 2. */
    kiln_tally *tallies;      /* Null, or beside `profile` a zeroed one for each task. */
    int64_t run;              /* How many runs of this loaded model started before this one. */
    int64_t poll_nanoseconds; /* How often to poll, between tasks; 0 for never. */
};

/* `dimensions` holds the gear's free dimensions. Inputs are dense, aligned to their element size
 * and never written. The caller provides each output of constant shape; the others' entries, and
 * those of opaque ports, are ignored. The run has IEEE 754's default floating-point mode, and the
 * caller's is put back. */
typedef kiln_status kiln_entry(const kiln_context *, const char *weights, const int64_t *dimensions,
                               const void *const *inputs, void *const *outputs);

static inline void kiln_parallel_for(const kiln_context *context, kiln_work *work,
                                     const void *arguments, int64_t count) {
    if (context->threads > 1 && count > 1) {
        context->services->parallel_for(context, work, arguments, count);
        return;
    }
    for (int64_t item = 0; item < count; item++) work(arguments, item, 0);
}

/* Memory that a kernel may use until it returns, or null. Not for use inside a work item. */
static inline void *kiln_scratch(const kiln_context *context, int64_t bytes) {
    return context->services->allocate(context, context->scratch_slot, bytes);
}

#endif
