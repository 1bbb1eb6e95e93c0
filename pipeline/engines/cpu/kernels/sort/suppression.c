#include "suppression.h"

#include "sort.h"

typedef struct {
    const kiln_suppression_arguments *arguments;
    kiln_sort_item *scratch;
    int64_t *counts;
} suppression;

static inline float area(kiln_box box) {
    float height = box.high[0] - box.low[0], width = box.high[1] - box.low[1];
    return height > 0 && width > 0 ? height * width : 0;
}

static inline int overlaps(kiln_box a, kiln_box b, float threshold) {
    kiln_box both;
    for (int axis = 0; axis < 2; axis++) {
        both.low[axis] = a.low[axis] > b.low[axis] ? a.low[axis] : b.low[axis];
        both.high[axis] = a.high[axis] < b.high[axis] ? a.high[axis] : b.high[axis];
    }
    float shared = area(both);
    return shared > 0 && shared / (area(a) + area(b) - shared) > threshold;
}

/* Higher scores get lower keys. */
static inline int64_t key_of(float score) {
    int64_t magnitude = __builtin_bit_cast(int32_t, score) & __INT32_MAX__;
    return score < 0 ? magnitude : -magnitude;
}

static void suppress_class(const void *arguments, int64_t item, int32_t thread) {
    const suppression *job = arguments;
    const kiln_suppression_arguments *a = job->arguments;
    const float *scores = a->scores + item * a->boxes;
    kiln_sort_item *candidates = job->scratch + thread * 2 * a->boxes;
    int64_t count = 0, kept = 0, image = item / a->classes;
    for (int64_t box = 0; box < a->boxes; box++)
        if (!a->score_threshold || scores[box] > *a->score_threshold)
            candidates[count++] = (kiln_sort_item){key_of(scores[box]), box};
    kiln_sort_items(candidates, candidates + a->boxes, count, 0, 1);

    kiln_box *winners = (kiln_box *)(candidates + a->boxes); /* A box is as large as an item. */
    for (int64_t n = 0; n < count && kept < a->most; n++) {
        kiln_box box = a->corners[image * a->boxes + candidates[n].index];
        int64_t rival = 0;
        while (rival < kept && !overlaps(box, winners[rival], *a->overlap_threshold)) rival++;
        if (rival < kept) continue;
        a->selected[item * a->most + kept] =
            (kiln_selection){image, item % a->classes, candidates[n].index};
        winners[kept++] = box;
    }
    job->counts[item] = kept;
}

kiln_status kiln_suppression(const kiln_context *context, const kiln_suppression_arguments *a) {
    int64_t lists = a->images * a->classes, items = context->threads * 2 * a->boxes;
    *a->count = 0;
    if (lists == 0 || a->most == 0) return KILN_OK;
    kiln_sort_item *scratch =
        kiln_scratch(context, items * sizeof(kiln_sort_item) + lists * sizeof(int64_t));
    if (!scratch) return KILN_OUT_OF_MEMORY;
    suppression job = {a, scratch, (int64_t *)(scratch + items)};
    kiln_parallel_for(context, suppress_class, &job, lists);
    for (int64_t list = 0; list < lists; list++)
        for (int64_t n = 0; n < job.counts[list]; n++)
            a->selected[(*a->count)++] = a->selected[list * a->most + n];
    return KILN_OK;
}
