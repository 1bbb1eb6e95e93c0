#include "services.h"

#include "float_mode.h"
#include "pool.h"
#include "system.h"

typedef struct {
    void *data;
    int64_t bytes;
} Block;

typedef struct {
    kiln_context context;
    kiln_services services;
    kiln_answer *answer;
    void *host;
    int32_t host_lock;
    int32_t cores;
    int32_t in_parallel_loop;
    int32_t blocks_lock; /* Streams allocate side by side, each in slots of its own. */
    int32_t slots;
    Block *blocks;
} Workspace;

static void parallel_for(const kiln_context *context, kiln_work *work, const void *arguments,
                         int64_t count) {
    Workspace *workspace = context->workspace;
    if (workspace->in_parallel_loop || count < 2) {
        for (int64_t item = 0; item < count; item++) work(arguments, item, 0);
        return;
    }
    workspace->in_parallel_loop = 1;
    pool_run(work, arguments, count, context->threads, workspace->cores);
    workspace->in_parallel_loop = 0;
}

static Block *find_block(Workspace *workspace, int32_t slot) {
    if (slot >= workspace->slots) {
        int32_t slots = 2 * slot + 8;
        Block *blocks = realloc(workspace->blocks, slots * sizeof *blocks);
        if (!blocks) return 0;
        while (workspace->slots < slots) blocks[workspace->slots++] = (Block){0, 0};
        workspace->blocks = blocks;
    }
    return &workspace->blocks[slot];
}

/* Activations in huge pages make convolutional networks about 2% faster. */
static void *fit_block(Block *block, int64_t bytes) {
    if (block->data && block->bytes >= bytes) return block->data;
    free(block->data);
    int64_t unit = bytes > HUGE_PAGE / 2 ? HUGE_PAGE : KILN_ALIGNMENT;
    block->bytes = (bytes / unit + 1) * unit;
    if (block->bytes < 0 || posix_memalign(&block->data, unit, block->bytes)) block->data = 0;
    else if (unit == HUGE_PAGE) madvise(block->data, block->bytes, MADV_HUGEPAGE);
    return block->data;
}

static void *allocate(const kiln_context *context, int32_t slot, int64_t bytes) {
    if (slot < 0 || bytes < 0) return 0; /* A size that overflowed. */
    Workspace *workspace = context->workspace;
    spin_lock(&workspace->blocks_lock);
    Block *block = find_block(workspace, slot);
    void *data = block ? fit_block(block, bytes) : 0;
    spin_unlock(&workspace->blocks_lock);
    return data;
}

static kiln_status ask_host(const kiln_context *context, kiln_request request) {
    Workspace *workspace = context->workspace;
    request.host = workspace->host;
    spin_lock(&workspace->host_lock);
    uint64_t mode = get_float_mode(); /* A framework may leave it changed. */
    workspace->answer(&request);
    set_float_mode(mode);
    spin_unlock(&workspace->host_lock);
    return request.status;
}

static void *output(const kiln_context *context, int32_t index, const int64_t *shape) {
    kiln_tensor tensor = {0, (int64_t *)shape};
    kiln_request request = {0, KILN_REQUEST_OUTPUT, index, 0, &tensor, KILN_OUT_OF_MEMORY};
    return ask_host(context, request) == KILN_OK ? tensor.data : 0;
}

static kiln_status framework(const kiln_context *context, int32_t function,
                             const kiln_tensor *inputs, kiln_tensor *outputs) {
    return ask_host(context, (kiln_request){0, KILN_REQUEST_FRAMEWORK, function, inputs, outputs,
                                            KILN_FRAMEWORK_FAILED});
}

static kiln_status poll(const kiln_context *context) {
    return ask_host(context, (kiln_request){.kind = KILN_REQUEST_POLL, .status = KILN_INTERRUPTED});
}

static int32_t within_pool(int32_t threads) {
    return threads < 1 ? 1 : threads > POOL_MAX_THREADS ? POOL_MAX_THREADS : threads;
}

int64_t kiln_services_version(void) { return KILN_SERVICES_VERSION; }

kiln_context *kiln_context_open(int32_t threads, int32_t cores, kiln_answer *answer, void *host) {
    Workspace *workspace = calloc(1, sizeof *workspace);
    if (!workspace) return 0;
    workspace->answer = answer;
    workspace->host = host;
    workspace->cores = within_pool(cores);
    workspace->services = (kiln_services){
        .version = KILN_SERVICES_VERSION,
        .parallel_for = parallel_for,
        .allocate = allocate,
        .output = output,
        .framework = framework,
        .clock = monotonic_nanoseconds,
        .poll = poll,
    };
    workspace->context = (kiln_context){
        .services = &workspace->services,
        .workspace = workspace,
        .threads = within_pool(threads),
    };
    pool_join();
    return &workspace->context;
}

void kiln_context_close(kiln_context *context) {
    Workspace *workspace = context->workspace;
    for (int32_t slot = 0; slot < workspace->slots; slot++) free(workspace->blocks[slot].data);
    free(workspace->blocks);
    free(workspace);
    pool_leave();
}
