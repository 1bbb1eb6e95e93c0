#include "bf16_chain.h"
#include "bf16_gemm.h"
#include "float_mode.h"

static kiln_bf16_gemm_arguments in_bf16(const kiln_layer *layer,
                                        const kiln_convolution_arguments *a) {
    kiln_bf16_gemm_arguments g = {
        a->input, layer->input_is_narrow, a->window, (const bf16 *)a->weights,
        a->groups, a->channels, a->filters,
        {a->output, a->output_stride, layer->scales, a->epilogue, layer->output_is_narrow,
         .gate = layer->gate},
    };
    /* A ring of one line is a plain matrix. */
    if (g.window.ring == 1) g.window.ring = g.window.height.pad = 0;
    return g;
}

static int64_t scratch_bytes(const kiln_layer *layer) {
    int64_t depth = window_taps(&layer->a.window) * layer->a.channels;
    return KILN_ALIGNMENT + kiln_bf16_gemm_alone_bytes(depth);
}

static void make_line(const kiln_layer *layer, const kiln_convolution_arguments *line,
                      window_scratch scratch) {
    kiln_bf16_gemm_arguments g = in_bf16(layer, line);
    kiln_bf16_gemm_alone(&g, (char *)kiln_round_up((int64_t)scratch.parts, KILN_ALIGNMENT));
}

kiln_status kiln_bf16_chain(const kiln_context *context, const kiln_bf16_chain_arguments *chain) {
    uint64_t started = start_flushing(FLUSH_OPERANDS | FLUSH_RESULTS);
    kiln_status status =
        kiln_chain_by_lines(context, chain, (kiln_line_method){scratch_bytes, make_line});
    stop_flushing(started);
    return status;
}
