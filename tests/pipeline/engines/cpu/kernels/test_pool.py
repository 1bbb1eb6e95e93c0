import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.kernel_harness import build, context, guarded, pointer

SOURCE = """
#include "kiln.h"
typedef struct { const kiln_context *context; int32_t *visits, *threads; int64_t inner; } Loop;

static void visit(const void *arguments, int64_t item, int32_t thread) {
    const Loop *loop = arguments;
    loop->visits[item]++;
    loop->threads[item] = thread;
}
void count_visits(const kiln_context *context, int32_t *visits, int32_t *threads, int64_t count) {
    kiln_parallel_for(context, visit, &(Loop){context, visits, threads}, count);
}

static void visit_row(const void *arguments, int64_t row, int32_t thread) {
    const Loop *loop = arguments;
    int64_t first = row * loop->inner;
    count_visits(loop->context, loop->visits + first, loop->threads + first, loop->inner);
}
void count_nested(const kiln_context *context, int32_t *visits, int32_t *threads, int64_t side) {
    kiln_parallel_for(context, visit_row, &(Loop){context, visits, threads, side}, side);
}

/* Each item waits a few seconds for the other, so both return 1 only if they overlap. */
static void meet(const void *arguments, int64_t item, int32_t thread) {
    const Loop *loop = arguments;
    volatile int32_t *here = loop->visits;
    int64_t deadline = loop->context->services->clock() + 10000000000;
    here[item] = 1;
    while (!here[1 - item] && loop->context->services->clock() < deadline) {}
    loop->threads[item] = here[1 - item];
}
int items_overlap(const kiln_context *context) {
    int32_t here[2] = {0}, met[2] = {0};
    kiln_parallel_for(context, meet, &(Loop){context, here, met}, 2);
    return met[0] && met[1];
}

int64_t allocate(const kiln_context *context, int32_t slot, int64_t bytes) {
    return (int64_t)context->services->allocate(context, slot, bytes);
}
"""


@pytest.fixture(scope="module")
def library():
    return build(source=SOURCE)


def visit(function, kiln, count, size):
    visits, threads = guarded(np.zeros(size, np.int32)), guarded(np.zeros(size, np.int32))
    function(kiln, pointer(visits), pointer(threads), ctypes.c_int64(count))
    assert (visits == 1).all()
    return threads


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_every_item_runs_once_on_a_thread_in_range(library, threads):
    with context(threads) as kiln:
        for count in [0, 1, 2, 3, 7, 255, 257, 100_003]:
            assert (visit(library.count_visits, kiln, count, count) < threads).all()


def test_a_loop_inside_an_item_runs_serially(library):
    with context(3) as kiln:
        assert (visit(library.count_nested, kiln, 300, 300 * 300) == 0).all()


def test_callers_share_the_pool(library):
    def call(seed):
        with context(3) as kiln:
            for count in np.random.default_rng(seed).integers(2, 3000, 200).tolist():
                visit(library.count_visits, kiln, count, count)

    with ThreadPoolExecutor(6) as callers:
        list(callers.map(call, range(6)))


def test_a_parked_worker_uses_no_cpu_and_wakes_again(library):
    with context(2) as kiln:
        assert library.items_overlap(kiln)
        time.sleep(0.2)
        before = time.process_time()
        time.sleep(0.2)
        assert time.process_time() - before < 0.02
        assert library.items_overlap(kiln)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_workers_of_its_own(library):
    with context(2) as kiln:
        assert library.items_overlap(kiln)
        if (child := os.fork()) == 0:
            os._exit(0 if library.items_overlap(kiln) else 1)
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs /proc")
def test_workers_end_with_the_last_context(library):
    before = set(Path("/proc/self/task").iterdir())
    with context(4) as kiln:
        visit(library.count_visits, kiln, 100, 100)
        workers = set(Path("/proc/self/task").iterdir()) - before
    assert len(workers) == 3
    time.sleep(0.2)  # A joined thread leaves /proc a moment later.
    assert not any(worker.exists() for worker in workers)


def test_blocks_are_aligned_kept_and_refused_when_impossible(library):
    allocate = library.allocate
    allocate.restype = ctypes.c_int64
    with context() as kiln:
        blocks = [allocate(kiln, slot, ctypes.c_int64(slot * 10)) for slot in range(100)]
        assert all(block and block % 64 == 0 for block in blocks)
        assert len(set(blocks)) == 100
        assert [allocate(kiln, slot, ctypes.c_int64(slot)) for slot in range(100)] == blocks
        assert not allocate(kiln, 0, ctypes.c_int64(-8))
        assert not allocate(kiln, 0, ctypes.c_int64(1 << 60))
        assert not allocate(kiln, 0, ctypes.c_int64((1 << 63) - 1))
        assert allocate(kiln, 0, ctypes.c_int64(3 << 20)) % (2 << 20) == 0
