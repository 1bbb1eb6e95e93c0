/* How a host program gets a context to run models with. Every .kiln file exports these, and any
 * file's will do for all models whose services version is no higher. Part of the file format.
 */
#ifndef SERVICES_H
#define SERVICES_H

#include "kiln.h"

typedef void *kiln_output_service(const kiln_context *, int32_t index, const int64_t *shape);
typedef kiln_status kiln_framework_service(const kiln_context *, int32_t function,
                                           const kiln_tensor *inputs, kiln_tensor *outputs);

KILN_EXPORT int64_t kiln_services_version(void);

/* Returns a context with a workspace of its own, or null. `cores` is how many the process may use.
 * The library that a context came from must never be unloaded. */
KILN_EXPORT kiln_context *kiln_context_open(int32_t threads, int32_t cores, kiln_output_service *,
                                            kiln_framework_service *);

KILN_EXPORT void kiln_context_close(kiln_context *);

#endif
