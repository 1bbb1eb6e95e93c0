#include "lifted_convolution.h"

enum { INPUT, WEIGHTS, BIAS };

/* Describes the operands, and says how far each is lifted. Sums start from the bias, which must
 * therefore be lifted as far as they are. */
static int plan_lifts(kiln_convolution_arguments *a, int64_t filter_slots, kiln_view *views) {
    const kiln_window *w = &a->window;
    views[INPUT] = (kiln_view){&a->input, a->groups * a->channels, 4,
                               {{w->width.inputs, w->width.pitch},
                                {w->height.inputs, w->height.pitch},
                                {w->depth.inputs, w->depth.pitch},
                                {w->images, w->image_pitch}}};
    views[WEIGHTS] = (kiln_view){&a->weights, filter_slots * window_taps(w) * a->channels};
    views[BIAS] = (kiln_view){&a->epilogue.bias, a->groups * a->filters};
    views[INPUT].lift = kiln_needed_lift(&views[INPUT]);
    views[WEIGHTS].lift = known_lift(a->tiny_weights) ?: kiln_needed_lift(&views[BIAS]);
    return views[BIAS].lift = views[INPUT].lift + views[WEIGHTS].lift;
}

int kiln_convolution_has_tiny(const kiln_convolution_arguments *a) {
    kiln_convolution_arguments copy = *a;
    kiln_view views[MOST_LIFTED];
    return plan_lifts(&copy, 0, views) > 0;
}

kiln_status kiln_convolve(const kiln_context *context, kiln_kernel *kernel,
                          const kiln_convolution_arguments *a, int64_t filter_slots) {
    kiln_convolution_arguments lifted = *a;
    kiln_lifted_call call = {kernel, a, &lifted, .epilogue = a->epilogue};
    int lift = plan_lifts(&lifted, filter_slots, call.operands);
    if (!lift) return kernel(context, a);
    lifted.epilogue = (kiln_epilogue){.bias = a->epilogue.bias};
    call.epilogue.bias = 0;
    call.result = (kiln_view){(const float **)&lifted.output, a->groups * a->filters, 1,
                              {{window_pixels(&a->window), a->output_stride}}, lift};
    return kiln_run_lifted(context, &call);
}
