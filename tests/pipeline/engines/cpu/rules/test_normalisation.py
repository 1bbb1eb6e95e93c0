import pytest

from tests.ops_harness import check_sizes, model_of
from tests.support import fired, normal


def written_out(rows, shape="s"):
    body = f"""s = Shape(x)
        rows = Reshape(x, {rows})
        normalised = InstanceNormalization<epsilon=0.1>(rows, scale, bias)
        y = Reshape(normalised, {shape})"""
    return model_of("float[n,6,h,4] x", body, scale=normal(rows[1]), bias=normal(rows[1], seed=1))


def test_groups_of_channels_are_normalised_where_they_lie():
    gear = check_sizes(written_out([0, 3, -1]), {"n": 2, "h": 5}, {"n": 1, "h": 1})
    assert fired(gear) == ["group_normalization"]


@pytest.mark.parametrize(
    "model",
    [written_out([0, 4, -1]), written_out([1, 3, -1]), written_out([0, 3, -1], [0, -1, 4])],
    ids=["rows cut channels", "rows span images", "the shape changes"],
)
def test_other_rows_are_left_alone(model):
    assert not fired(check_sizes(model, {"n": 2, "h": 5}))
