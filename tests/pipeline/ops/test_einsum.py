import numpy as np
import pytest

import graphkiln
from tests.ops_harness import model_of
from tests.support import assert_same, build, random_feeds

INPUTS = "float[b,n,4] x, float[b,4,m] y, float[4,4] w, float[1,4,m] u, float[n] v"
CASES = {
    "bij,bjk->bik": "x, y",
    "bij, jj, bjk -> kb": "x, w, y",
    "...ij,...jk": "x, u",
    "bij,jk->i": "x, w",
    "i,j->ji": "v, v",
    "bij,bij->b": "x, x",
    "ii": "w",
    "aB": "w",
    "i,bij,jk,bkl": "v, x, w, y",
}


def test_equations_match_numpy_at_any_size():
    body = (f'r{n} = Einsum<equation="{e}">({names})' for n, (e, names) in enumerate(CASES.items()))
    model = model_of(INPUTS, "\n".join(body))
    with build(model) as compiled:
        for b, n, m in (2, 5, 19), (1, 1, 1), (3, 0, 2):
            feeds = random_feeds(model, b=b, n=n, m=m)
            operands = ([feeds[name] for name in names.split(", ")] for names in CASES.values())
            wanted = [np.einsum(e, *arrays) for e, arrays in zip(CASES, operands, strict=True)]
            assert_same(compiled.run(feeds), {f"r{n}": want for n, want in enumerate(wanted)})


@pytest.mark.parametrize("equation", ["ij,jk", "ijk", "ij->k", "ij->ii", "i.j", "i"])
def test_a_bad_equation_is_refused(equation):
    with pytest.raises(graphkiln.GraphKilnError, match="Einsum"):
        build(model_of("float[2,2] x", f'y = Einsum<equation="{equation}">(x)'))
