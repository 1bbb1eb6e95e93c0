import tempfile

import pytest

from graphkiln.pipeline import fingerprint
from graphkiln.pipeline.engines.cpu import library
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.runtime import native
from graphkiln.runtime.errors import BuildError, UnreachableError
from graphkiln.store import open_store

HOST = find_target("host")


def answer(number):
    return f'#include "kiln.h"\nKILN_EXPORT int answer(void) {{ return {number}; }}'


def test_only_new_text_is_compiled(tmp_path, monkeypatch):
    store = open_store(str(tmp_path))
    first = library.link_model(answer(1), HOST, store)
    compiled, compile_object = [], library.compile_object
    monkeypatch.setattr(
        library,
        "compile_object",
        lambda text, target: compiled.append(text) or compile_object(text, target),
    )
    assert library.link_model(answer(1), HOST, store) == first
    second = library.link_model(answer(2), HOST, store)
    assert compiled == [answer(2)]
    assert [native.load_library(code).answer() for code in (first, second)] == [1, 2]


def test_what_is_compiled_during_an_upgrade_is_not_cached(tmp_path, monkeypatch):
    """Clang then reads the new headers, while the key names the old ones."""
    store = open_store(str(tmp_path))
    monkeypatch.setattr(fingerprint, "_modules_have_changed", lambda imported: True)
    library.link_model(answer(1), HOST, store)
    assert store.lookup(library._cache_key(answer(1), HOST)) is None


def test_two_empty_stores_give_the_same_bytes(tmp_path):
    one, two = (
        library.link_model(answer(1), HOST, open_store(str(tmp_path / name))) for name in "ab"
    )
    assert one == two


def test_a_compiler_error_is_a_build_error(tmp_path):
    with pytest.raises(BuildError, match="undeclared"):
        library.link_model("int f(void) { return x; }", HOST, open_store(str(tmp_path)))


def test_a_missing_temporary_folder_is_blamed_on_the_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(UnreachableError, match="TMPDIR"):
        library.link_model(answer(1), HOST, open_store(str(tmp_path)))
