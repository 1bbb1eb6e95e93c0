#include "random_key.h"

kiln_status kiln_random_key(const kiln_context *context, const kiln_random_key_arguments *a) {
    *a->key = a->seed + context->run;
    /* Runs that read the clock at the same moment still differ in their workspaces. */
    if (a->is_fresh) *a->key += context->services->clock() ^ (uint64_t)context->workspace << 20;
    return KILN_OK;
}
