import numpy as np
import pytest

from tests.ops_harness import assert_fails, model_of
from tests.support import assert_same, build, check, normal, reference


def test_top_k_breaks_ties_by_position_for_any_k():
    model = model_of(
        "float[a,b] x, int64[a,b] whole, int64[1] k",
        """v, i = TopK(x, k)
        least, j = TopK<largest=0>(whole, k)
        down, m = TopK<axis=0>(x, [1])""",
    )
    with build(model) as compiled:
        for shape, k in [((1, 1), 1), ((3, 9), 9), ((40, 700), 5), ((2, 3000), 800), ((2, 4), 0)]:
            x = (normal(*shape) * 9).round()
            feeds = {"x": x, "whole": x.astype(np.int64) << 55, "k": np.array([k])}
            assert_same(compiled.run(feeds), reference(model, feeds), 0)
        assert_fails(compiled, feeds | {"k": np.array([5])}, "TopK.*k is not between")


def test_top_k_orders_extreme_values():
    model = model_of("double[6] x, uint64[3] u", "v, i = TopK(x, [6])\nw, j = TopK(u, [3])")
    x = np.array([-0.0, np.inf, -np.nan, 0.0, -np.inf, 5e-324])
    with build(model) as compiled:
        got = compiled.run({"x": x, "u": np.uint64([1, 2**64 - 1, 2**63])})
    assert (got["i"].tolist(), got["j"].tolist()) == ([2, 1, 5, 0, 3, 4], [1, 2, 0])


@pytest.mark.parametrize("attributes", ["", "<sorted=0>", "<axis=1>", "<axis=0, sorted=0>"])
def test_unique(attributes):
    model = model_of("float[a,b] x", f"y, first, inverse, counts = Unique{attributes}(x)")
    check(model, *({"x": normal(*s).round() + 0} for s in [(1, 1), (60, 2), (3, 50), (0, 0)]))


@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression(centred):
    model = model_of(
        "float[n,b,4] boxes, float[n,c,b] scores, int64[1] most, float[1] overlap",
        f"""y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, most, overlap, [0.2])
        every = NonMaxSuppression<center_point_box={centred}>(boxes, scores, most)
        none = NonMaxSuppression(boxes, scores)""",
    )
    with build(model) as compiled:
        for n, c, b, most in [
            (2, 3, 200, 2**62),
            (1, 1, 1, 1),
            (1, 2, 50, 4),
            (1, 2, 0, 3),
            (1, 1, 5, 0),
        ]:
            feeds = {"boxes": normal(n, b, 4) + 1, "scores": normal(n, c, b).round(1)}
            feeds |= {"most": np.array([most]), "overlap": np.float32([0.3])}
            assert_same(compiled.run(feeds), reference(model, feeds))
        assert_fails(compiled, feeds | {"overlap": np.float32([2])}, "iou_threshold")
