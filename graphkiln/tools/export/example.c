/* Runs the model once and prints its outputs.
 *
 *     cc example.c -o example -L. -l@name@ -lpthread -ldl -Wl,-rpath,"$PWD"
 *     ./example [@name@.weights [INPUT.npy ...]]
 *
 * Give one file from numpy.save for each input, in order. Any that is left out is filled with
 * ones at its smallest shape, or takes its default if it has one.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "@name@.h"

/* The dtypes that C has: NumPy's name and code, the C type, and how to print it. */
#define DTYPES(X)                            \
    X("float32", "<f4", float, "%.9g")       \
    X("float64", "<f8", double, "%.17g")     \
    X("bool", "|b1", uint8_t, "%" PRIu8)     \
    X("int8", "|i1", int8_t, "%" PRId8)      \
    X("int16", "<i2", int16_t, "%" PRId16)   \
    X("int32", "<i4", int32_t, "%" PRId32)   \
    X("int64", "<i8", int64_t, "%" PRId64)   \
    X("uint8", "|u1", uint8_t, "%" PRIu8)    \
    X("uint16", "<u2", uint16_t, "%" PRIu16) \
    X("uint32", "<u4", uint32_t, "%" PRIu32) \
    X("uint64", "<u8", uint64_t, "%" PRIu64)

static void fail(const char *subject, const char *message) {
    fprintf(stderr, "%s: %s\n", subject, message);
    exit(1);
}

static size_t count_items(const model_tensor *tensor) {
    size_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) count *= (size_t)tensor->shape[axis];
    return count;
}

static void allocate(model_tensor *tensor, const model_port *port) {
    tensor->data = calloc(count_items(tensor) + 1, (size_t)port->item_bytes);
    if (!tensor->data) fail(port->name, "There is not enough memory.");
}

static void fill_with_ones(model_tensor *tensor, const model_port *port) {
    tensor->rank = port->rank;
    memcpy(tensor->shape, port->smallest, sizeof tensor->shape);
    allocate(tensor, port);
    for (size_t item = 0, count = count_items(tensor); item < count; item++) {
#define SET(name, code, type, format) \
    if (!strcmp(port->dtype, name)) ((type *)tensor->data)[item] = 1;
        DTYPES(SET)
        if (!strcmp(port->dtype, "float16")) ((uint16_t *)tensor->data)[item] = 0x3C00;
        if (!strcmp(port->dtype, "bfloat16")) ((uint16_t *)tensor->data)[item] = 0x3F80;
    }
}

static int has_dtype(const char *header, const model_port *port) {
#define MATCH(name, code, type, format) \
    if (!strcmp(port->dtype, name)) return strstr(header, "'" code "'") != NULL;
    DTYPES(MATCH)
    MATCH("float16", "<f2", , )
    return strstr(header, port->item_bytes == 1 ? "V1'" : "V2'") != NULL;
}

static void read_npy(model_tensor *tensor, const model_port *port, const char *path) {
    char header[1024];
    FILE *file = fopen(path, "rb");
    if (!file) fail(path, "The file cannot be opened.");
    /* Ten bytes of magic, version and length, and then a line of text. */
    if (fread(header, 1, 10, file) != 10 || memcmp(header, "\x93NUMPY\1", 7) ||
        !fgets(header, sizeof header, file) || !strstr(header, "False") || !strchr(header, '('))
        fail(path, "This is not a row-major array from numpy.save.");
    if (!has_dtype(header, port)) fail(path, "The array does not have its input's dtype.");
    for (char *text = strchr(header, '(') + 1; *text >= '0' && *text <= '9';) {
        if (tensor->rank == MODEL_MAX_RANK) fail(path, "The array has too many dimensions.");
        tensor->shape[tensor->rank++] = strtoll(text, &text, 10);
        text += strspn(text, ", ");
    }
    allocate(tensor, port);
    size_t count = count_items(tensor);
    if (fread(tensor->data, (size_t)port->item_bytes, count, file) != count)
        fail(path, "The file is truncated.");
    fclose(file);
}

/* Prints a number, or for a dtype that C lacks its bits. */
static void print_item(const model_port *port, const void *data, size_t item) {
#define PRINT(name, code, type, format)                 \
    if (!strcmp(port->dtype, name)) {                   \
        printf(" " format, ((const type *)data)[item]); \
        return;                                         \
    }
    DTYPES(PRINT)
    const uint8_t *bytes = (const uint8_t *)data + item * (size_t)port->item_bytes;
    printf(" 0x");
    for (int byte = port->item_bytes; byte-- > 0;) printf("%02x", bytes[byte]);
}

static void print_output(const model_tensor *tensor, const model_port *port) {
    printf("%s %s [", port->name, port->dtype);
    for (int axis = 0; axis < tensor->rank; axis++)
        printf("%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
    printf("]\n");
    for (size_t item = 0; item < count_items(tensor); item++) print_item(port, tensor->data, item);
    printf("\n");
}

int main(int argc, char **argv) {
    static model_tensor inputs[MODEL_INPUTS + 1], outputs[MODEL_OUTPUTS + 1];
    if (argc - 2 > MODEL_INPUTS) fail(argv[argc - 1], "There are more files than inputs.");
    for (int index = 0; index < MODEL_INPUTS; index++) {
        const model_port *port = model_input(index);
        if (index + 2 < argc) read_npy(&inputs[index], port, argv[index + 2]);
        else if (!port->optional) fill_with_ones(&inputs[index], port);
    }

    model_handle *handle;
    const char *weights = argc > 1 ? argv[1] : "@name@.weights";
    const char *error = model_open(weights, 0, &handle);
    if (error) fail(weights, error);
    error = model_run(handle, inputs, outputs);
    model_close(handle);
    if (error) fail(argv[0], error);

    for (int index = 0; index < MODEL_OUTPUTS; index++) {
        print_output(&outputs[index], model_output(index));
        free(outputs[index].data);
    }
    for (int index = 0; index < MODEL_INPUTS; index++) free(inputs[index].data);
    return 0;
}
