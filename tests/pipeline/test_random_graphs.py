import pytest

from tests.random_graphs import check_seed

BATCH = 20


@pytest.mark.parametrize("first", range(0, 240, BATCH))
def test_random_graphs_agree_with_onnx_runtime(first):
    checked = [check_seed(seed) > 0 for seed in range(first, first + BATCH)]
    assert sum(checked) >= BATCH - 3
