from dataclasses import replace

import onnx
import pytest
from playwright.sync_api import expect

from tests.commands import command, files_here
from tests.runtime.handmade import HOST, adder, write
from tests.support import normal, parse

HOSTILE = "<script>alert(1)</script>"


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse(
        """g (float[n,32] x) => (float[n,32] y) {
            a = MatMul(x, w)
            b = Relu(a)
            c = Sin(b)
            y = MatMul(c, w)
        }""",
        w=normal(32, 32),
    )
    model.graph.node[0].name, model.graph.node[2].name = HOSTILE, "sine"
    onnx.save(model, "m.onnx")
    return "m.onnx"


def test_the_page_shows_engines_fusions_memory_and_the_profile(source, page, tmp_path):
    command("compile", source, "--no-verify", "--option", 'pin={"sine": "framework"}')
    command("inspect", "m.kiln", "--html")
    page.goto((tmp_path / "m.html").as_uri())
    engines = page.locator("#engines + .scroll")
    expect(engines.locator("tr", has_text="framework")).to_contain_text("pinned")
    expect(engines).to_contain_text(HOSTILE)
    expect(page.locator("#fusions + .scroll")).to_contain_text("fired")
    expect(page.locator(".plan rect").first).to_be_visible()
    expect(page.locator("#profile + p")).to_contain_text("ms in all")
    assert page.locator("script, link, img").count() == 0


def test_a_page_without_a_profile_says_why(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "m.kiln", adder(2), target=replace(HOST, cpu_features=("teleport",)))
    command("inspect", "m.kiln", "--html", "-o", "foreign.html")
    command("inspect", "m.kiln", "--html", "--no-profile")
    command("inspect", "m.kiln", "-o", "unasked.html", status=2)
    command("inspect", "m.kiln", "--html", "-o", "m.kiln", status=2)
    assert files_here() == ["foreign.html", "m.html", "m.kiln"]
    assert "this machine lacks: teleport" in (tmp_path / "foreign.html").read_text()
    assert "No profile was asked for" in (tmp_path / "m.html").read_text()
