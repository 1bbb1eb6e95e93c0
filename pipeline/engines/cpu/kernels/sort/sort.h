/* Finds the least `count` items of each row, in order. Of equal items, the earlier comes first. */
#pragma once

#include "kiln.h"

typedef struct {
    int64_t rows, length, count;
    int64_t width;       /* An item is this many keys, which compare like the letters of a word. */
    const int64_t *keys; /* [rows][length][width] */
    int64_t *order;      /* [rows][count] */
} kiln_sort_arguments;

kiln_status kiln_sort(const kiln_context *, const kiln_sort_arguments *);

typedef struct {
    int64_t key, index; /* The first of its keys, and its place in its row. */
} kiln_sort_item;

/* Sorts stably. `spare` has room for as many items. `keys` is read only if `width` is above 1. */
void kiln_sort_items(kiln_sort_item *items, kiln_sort_item *spare, int64_t count,
                     const int64_t *keys, int64_t width);
