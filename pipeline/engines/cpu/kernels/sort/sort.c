#include "sort.h"

enum { SHORT_RUN = 8, KEYS_PER_SHARE = 1 << 12 };

static inline int precedes(kiln_sort_item a, kiln_sort_item b, const int64_t *keys, int64_t width) {
    for (int64_t n = 1; n < width && a.key == b.key; n++) {
        a.key = keys[a.index * width + n];
        b.key = keys[b.index * width + n];
    }
    return a.key < b.key;
}

void kiln_sort_items(kiln_sort_item *items, kiln_sort_item *spare, int64_t count,
                     const int64_t *keys, int64_t width) {
    if (count <= SHORT_RUN) {
        for (int64_t n = 1; n < count; n++) {
            kiln_sort_item item = items[n];
            int64_t place = n;
            for (; place > 0 && precedes(item, items[place - 1], keys, width); place--)
                items[place] = items[place - 1];
            items[place] = item;
        }
        return;
    }
    int64_t half = count / 2;
    kiln_sort_items(items, spare, half, keys, width);
    kiln_sort_items(items + half, spare, count - half, keys, width);
    __builtin_memcpy(spare, items, half * sizeof *items);
    kiln_sort_item *left = spare, *right = items + half, *merged = items;
    while (left < spare + half && right < items + count) {
        int from_right = precedes(*right, *left, keys, width);
        *merged++ = *(from_right ? right : left);
        right += from_right;
        left += !from_right;
    }
    __builtin_memcpy(merged, left, (spare + half - left) * sizeof *items);
}

typedef struct {
    const kiln_sort_arguments *arguments;
    kiln_sort_item *scratch;
    int64_t capacity, rows_per_share;
} sorting;

/* Candidates gather until their room is full, and are then cut down to the best `count`. The worst
 * of those bars most later items with one comparison. */
static void sort_row(const sorting *job, int64_t row, kiln_sort_item *items) {
    const kiln_sort_arguments *a = job->arguments;
    const int64_t width = a->width, length = a->length, *keys = a->keys + row * length * width;
    int64_t held = 0, bar = __INT64_MAX__;
    for (int64_t index = 0; index < length; index++) {
        int64_t key = width ? keys[index * width] : 0;
        if (key > bar) continue;
        if (held == job->capacity) {
            kiln_sort_items(items, items + job->capacity, held, keys, width);
            held = a->count;
            bar = items[held - 1].key;
        }
        items[held++] = (kiln_sort_item){key, index};
    }
    kiln_sort_items(items, items + job->capacity, held, keys, width);
    for (int64_t n = 0; n < a->count; n++) a->order[row * a->count + n] = items[n].index;
}

static void sort_share(const void *arguments, int64_t share, int32_t thread) {
    const sorting *job = arguments;
    int64_t first = share * job->rows_per_share;
    int64_t end = first + job->rows_per_share;
    for (int64_t row = first; row < end && row < job->arguments->rows; row++)
        sort_row(job, row, job->scratch + thread * 2 * job->capacity);
}

kiln_status kiln_sort(const kiln_context *context, const kiln_sort_arguments *a) {
    if (a->rows == 0 || a->count == 0) return KILN_OK;
    int64_t room = 2 * a->count + SHORT_RUN / 2;
    sorting job = {a, 0, room < a->length ? room : a->length, KEYS_PER_SHARE / a->length + 1};
    int64_t threads = a->rows > job.rows_per_share ? context->threads : 1;
    job.scratch = kiln_scratch(context, threads * 2 * job.capacity * sizeof(kiln_sort_item));
    if (!job.scratch) return KILN_OUT_OF_MEMORY;
    kiln_parallel_for(context, sort_share, &job, (a->rows - 1) / job.rows_per_share + 1);
    return KILN_OK;
}
