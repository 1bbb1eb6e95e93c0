/* The functions of model.h. */

/* A context, and the outputs of the run that is using it. */
typedef struct {
    kiln_context *context;
    model_tensor *outputs;
} Workspace;

struct model_handle {
    Weights weights;
    void *library;
    int library_descriptor;
    kiln_entry *entries[COUNT(GEARS)];
    int32_t threads, cores;
    int64_t runs;
    Workspace *idle[256];
};

const model_port *model_input(int32_t index) {
    return index >= 0 && index < MODEL_INPUTS ? &INPUT_PORTS[index] : 0;
}

const model_port *model_output(int32_t index) {
    return index >= 0 && index < MODEL_OUTPUTS ? &OUTPUT_PORTS[index] : 0;
}

static const char *find_entries(model_handle *handle) {
    handle->library = load_code(&handle->library_descriptor);
    if (!handle->library) return "The model's native code cannot be loaded.";
    for (int32_t gear = 0; gear < COUNT(GEARS); gear++)
        handle->entries[gear] = dlsym(handle->library, GEARS[gear].entry);
    return 0;
}

static const char *open_model(const char *path, int mapped, int32_t threads,
                              model_handle **opened) {
    *opened = 0;
    if (threads < 0) return "The number of threads is negative.";
    for (int32_t n = 0; n < COUNT(FEATURES); n++)
        if (!cpu_has(FEATURES[n])) return "This CPU cannot run the target " TARGET_NAME ".";
    /* All exported models in a program take their thread pool from the one that is linked first. */
    if (kiln_services_version() < KILN_SERVICES_VERSION)
        return "A model from an older GraphKiln is linked before this one. Link it after.";
    model_handle *handle = calloc(1, sizeof *handle);
    if (!handle) return OUT_OF_MEMORY;
    handle->library_descriptor = -1;
    handle->cores = usable_cores();
    handle->threads = threads ? threads : handle->cores;
    const char *error = load_weights(&handle->weights, path, mapped, handle->cores);
    if (!error) error = find_entries(handle);
    if (error) model_close(handle);
    else *opened = handle;
    return error;
}

const char *model_open(const char *weights_path, int32_t threads, model_handle **opened) {
    return open_model(weights_path, 0, threads, opened);
}

const char *model_open_mapped(const char *weights_path, int32_t threads, model_handle **opened) {
    return open_model(weights_path, 1, threads, opened);
}

static void close_workspace(Workspace *workspace) {
    if (workspace) kiln_context_close(workspace->context);
    free(workspace);
}

void model_close(model_handle *handle) {
    if (!handle) return;
    for (int32_t slot = 0; slot < COUNT(handle->idle); slot++) close_workspace(handle->idle[slot]);
    if (handle->library) dlclose(handle->library);
    if (handle->library_descriptor >= 0) close(handle->library_descriptor);
    free_weights(&handle->weights);
    free(handle);
}

/* Binds the free dimensions in `declared`. Those not yet bound are -1 in `bound`. */
static int bind_shape(const Shape *declared, int32_t rank, const int64_t *sizes, int64_t *bound) {
    if (rank != declared->rank) return 0;
    for (int32_t axis = 0; axis < rank; axis++) {
        int64_t wanted = declared->sizes[axis];
        if (wanted < 0 && bound[-wanted - 1] < 0) bound[-wanted - 1] = sizes[axis];
        if (sizes[axis] < 0 || sizes[axis] != (wanted < 0 ? bound[-wanted - 1] : wanted)) return 0;
    }
    return 1;
}

static int fits(const Gear *gear, const model_tensor *inputs, int64_t *dimensions) {
    for (int32_t n = 0; n < gear->dimension_count; n++) dimensions[n] = -1;
    for (int32_t index = 0; index < MODEL_INPUTS; index++) {
        const Input *input = &gear->inputs[index];
        int given = inputs[index].data || input->default_offset < 0;
        int32_t rank = given ? inputs[index].rank : input->default_shape.rank;
        const int64_t *sizes = given ? inputs[index].shape : input->default_shape.sizes;
        if (!bind_shape(&input->shape, rank, sizes, dimensions)) return 0;
    }
    for (int32_t n = 0; n < gear->dimension_count; n++) {
        Range range = gear->dimensions[n];
        if (dimensions[n] < 0) dimensions[n] = range.low;
        if (dimensions[n] < range.low || dimensions[n] > range.high) return 0;
    }
    return 1;
}

/* Returns a tensor's size in bytes, or -1 if that overflows. */
static int64_t count_bytes(const model_port *port, const int64_t *shape) {
    int64_t bytes = port->item_bytes;
    for (int32_t axis = 0; axis < port->rank; axis++)
        if (__builtin_mul_overflow(bytes, shape[axis], &bytes)) return -1;
    return bytes;
}

static const char *point_at_inputs(const Gear *gear, const char *weights,
                                   const model_tensor *inputs, const void **pointers) {
    for (int32_t index = 0; index < MODEL_INPUTS; index++) {
        const model_port *port = &INPUT_PORTS[index];
        pointers[index] = inputs[index].data;
        if ((size_t)pointers[index] % (port->item_bytes < 8 ? port->item_bytes : 8))
            return "An input is not aligned to the size of its elements.";
        if (pointers[index]) continue;
        if (port->optional) pointers[index] = weights + gear->inputs[index].default_offset;
        else if (count_bytes(port, inputs[index].shape)) return "An input has no data.";
    }
    return 0;
}

static void *make_output(model_tensor *outputs, int32_t index, const int64_t *shape) {
    model_tensor *output = &outputs[index];
    output->rank = OUTPUT_PORTS[index].rank;
    for (int32_t axis = 0; axis < output->rank; axis++) output->shape[axis] = shape[axis];
    int64_t bytes = count_bytes(&OUTPUT_PORTS[index], shape);
    free(output->data);
    if (bytes < 0 || posix_memalign(&output->data, KILN_ALIGNMENT, bytes ? bytes : 1))
        output->data = 0;
    return output->data;
}

static int make_constant_outputs(const Gear *gear, model_tensor *outputs, void **pointers) {
    for (int32_t index = 0; index < MODEL_OUTPUTS; index++) {
        const Shape *shape = &gear->outputs[index];
        int constant = 1;
        for (int32_t axis = 0; axis < shape->rank; axis++) constant &= shape->sizes[axis] >= 0;
        if (constant && !(pointers[index] = make_output(outputs, index, shape->sizes))) return 0;
    }
    return 1;
}

static void answer(kiln_request *request) {
    Workspace *workspace = request->host;
    if (request->kind != KILN_REQUEST_OUTPUT) return;
    kiln_tensor *wanted = request->outputs;
    wanted->data = make_output(workspace->outputs, request->index, wanted->shape);
    request->status = KILN_OK;
}

/* Idle workspaces are swapped in and out without a lock, which a fork could leave held. */
static Workspace *swap_idle(model_handle *handle, int32_t slot, Workspace *workspace) {
    return __atomic_exchange_n(&handle->idle[slot], workspace, __ATOMIC_ACQ_REL);
}

static void give_back(model_handle *handle, Workspace *workspace) {
    for (int32_t slot = 0; workspace && slot < COUNT(handle->idle); slot++)
        workspace = swap_idle(handle, slot, workspace);
    close_workspace(workspace);
}

static Workspace *take_workspace(model_handle *handle) {
    Workspace *workspace;
    for (int32_t slot = 0; slot < COUNT(handle->idle); slot++)
        if ((workspace = swap_idle(handle, slot, 0))) return workspace;
    if (!(workspace = calloc(1, sizeof *workspace))) return 0;
    workspace->context = kiln_context_open(handle->threads, handle->cores, answer, workspace);
    if (workspace->context) return workspace;
    free(workspace);
    return 0;
}

static const char *run_gear(model_handle *handle, int32_t number, const int64_t *dimensions,
                            const model_tensor *inputs, model_tensor *outputs) {
    const Gear *gear = &GEARS[number];
    const char *weights = handle->weights.data;
    const void *sources[MODEL_INPUTS + 1];
    void *results[MODEL_OUTPUTS + 1] = {0};
    const char *error = point_at_inputs(gear, weights, inputs, sources);
    if (error) return error;
    if (!make_constant_outputs(gear, outputs, results)) return OUT_OF_MEMORY;
    Workspace *workspace = take_workspace(handle);
    if (!workspace) return OUT_OF_MEMORY;
    workspace->outputs = outputs;
    workspace->context->run = __atomic_fetch_add(&handle->runs, 1, __ATOMIC_RELAXED);
    kiln_status status =
        handle->entries[number](workspace->context, weights, dimensions, sources, results);
    give_back(handle, workspace);
    return status == KILN_OK ? 0 : status < 0 ? OUT_OF_MEMORY : gear->faults[status - 1];
}

const char *model_run(model_handle *handle, const model_tensor *inputs, model_tensor *outputs) {
    for (int32_t index = 0; index < MODEL_OUTPUTS; index++) outputs[index] = (model_tensor){0};
    int64_t dimensions[MAX_DIMENSIONS + 1];
    int32_t gear = 0;
    while (gear < COUNT(GEARS) && !fits(&GEARS[gear], inputs, dimensions)) gear++;
    if (gear == COUNT(GEARS)) return WRONG_SHAPES;
    const char *error = run_gear(handle, gear, dimensions, inputs, outputs);
    for (int32_t index = 0; error && index < MODEL_OUTPUTS; index++) {
        free(outputs[index].data);
        outputs[index] = (model_tensor){0};
    }
    return error;
}
