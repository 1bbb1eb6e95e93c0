/* The form of a model's description in C. The library's source is model.h, this file, the
 * generated tables, machine.c, weights.c and model.c, in that order. */

#define COUNT(array) (int32_t)(sizeof array / sizeof *array)

typedef struct {
    int32_t rank;
    int64_t sizes[MODEL_MAX_RANK]; /* -n stands for the n-th free dimension, or in an output any. */
} Shape;

typedef struct {
    Shape shape;
    int64_t default_offset; /* In the weights, or -1. */
    Shape default_shape;
} Input;

typedef struct {
    int64_t low, high;
} Range;

typedef struct {
    const char *entry;
    const Input *inputs;
    const Shape *outputs;
    int32_t dimension_count;
    const Range *dimensions;
    const char *const *faults;
} Gear;
