"""The tile unit is used only with permission, and only if it works."""

import pytest

from graphkiln.runtime.cpu import cpu_features
from graphkiln.runtime.features import NO_AMX_VARIABLE
from graphkiln.runtime.native import unload_library
from tests.amx_harness import TILE_MODEL, model_variable, needs_x86
from tests.kernel_harness import SIXTEEN_LANES, build

pytestmark = needs_x86


@pytest.fixture
def library():
    """One that has no verdict on the unit yet."""
    yield (loaded := build.__wrapped__("amx", target=TILE_MODEL))
    unload_library(loaded)


def test_permission_is_asked_once_and_not_at_load(library, monkeypatch):
    monkeypatch.setenv(NO_AMX_VARIABLE, "0")
    assert model_variable(library, "requests").value == 0
    assert [library.kiln_amx_usable() for _ in range(3)] == [1, 1, 1]
    assert model_variable(library, "requests").value == 1


@pytest.mark.parametrize("fault", ["refuses", "errs"])
def test_a_refusal_or_a_wrong_product_gives_the_vector_path(library, fault):
    model_variable(library, fault).value = 1
    assert not library.kiln_amx_usable()


def test_opting_out_asks_for_nothing(library, monkeypatch):
    monkeypatch.setenv(NO_AMX_VARIABLE, "1")
    assert not library.kiln_amx_usable()
    assert model_variable(library, "requests").value == 0


def test_the_real_unit_passes_its_test_wherever_the_loader_finds_it():
    library = build("amx", target=SIXTEEN_LANES)
    assert library.kiln_amx_usable() == ("amx_tile" in cpu_features())
