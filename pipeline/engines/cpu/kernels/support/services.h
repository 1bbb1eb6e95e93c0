/* How a host program gets a context to run models with. Every .kiln file exports these, and any
 * file's will do for all models whose services version is no higher. Part of the file format.
 */
#ifndef SERVICES_H
#define SERVICES_H

#include "kiln.h"

enum { KILN_REQUEST_OUTPUT, KILN_REQUEST_FRAMEWORK, KILN_REQUEST_POLL };

/* The `output`, `framework` and `poll` services, which only the host program can provide. A
 * request counts as failed until the host sets `status`, so an interrupted host does no harm. */
typedef struct {
    void *host;
    int32_t kind;
    int32_t index; /* Of the model's output, or of the framework function. */
    const kiln_tensor *inputs;
    kiln_tensor *outputs; /* For a model's output: one tensor, whose `data` the host sets. */
    kiln_status status;
} kiln_request;

/* Called for one request at a time, on any thread of the run. */
typedef void kiln_answer(kiln_request *);

KILN_EXPORT int64_t kiln_services_version(void);

/* Returns a context with a workspace of its own, or null. `cores` is how many the process may use.
 * The library that a context came from must never be unloaded. */
KILN_EXPORT kiln_context *kiln_context_open(int32_t threads, int32_t cores, kiln_answer *,
                                            void *host);

KILN_EXPORT void kiln_context_close(kiln_context *);

#endif
