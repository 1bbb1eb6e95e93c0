/* The C interface of a model that GraphKiln compiled. example.c shows it in use. */
#ifndef MODEL_H
#define MODEL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MODEL_INPUTS @inputs@
#define MODEL_OUTPUTS @outputs@
#define MODEL_MAX_RANK @max_rank@

/* An input or an output. In a model with gears, the shapes are those of the first. */
typedef struct {
    const char *name;  /* UTF-8. */
    const char *dtype; /* NumPy's name, such as "float32". */
    int32_t item_bytes;
    int32_t optional;
    int32_t rank;
    int64_t shape[MODEL_MAX_RANK];    /* -1 where the size is not a constant. */
    int64_t smallest[MODEL_MAX_RANK]; /* The same, with the lowest size above 0 that is allowed. */
} model_port;

/* A dense row-major array of its port's dtype. */
typedef struct {
    void *data;
    int32_t rank;
    int64_t shape[MODEL_MAX_RANK];
} model_tensor;

typedef struct model_handle model_handle;

/* The ports, in the source model's order; null past the last. */
const model_port *model_input(int32_t index);
const model_port *model_output(int32_t index);

/* Functions that can fail return null, or else a message that the caller does not free. */

/* Reads the weights into memory and checks them. The file is not needed afterwards. With `threads`
 * 0, a run uses every core that the process may. */
const char *model_open(const char *weights_path, int32_t threads, model_handle **handle);

/* The same, but shares the file's pages with other processes. Nothing may write to the file until
 * the handle is closed. */
const char *model_open_mapped(const char *weights_path, int32_t threads, model_handle **handle);

/* Takes a tensor for each input; an optional one is left out by giving it null data. Fills a
 * tensor for each output, whose data the caller releases with free(). On failure there is nothing
 * to release. Any number of threads may run one handle at once, also after a fork. */
const char *model_run(model_handle *handle, const model_tensor *inputs, model_tensor *outputs);

/* Frees all memory and threads. No run may be in progress. */
void model_close(model_handle *handle);

#ifdef __cplusplus
}
#endif

#endif
