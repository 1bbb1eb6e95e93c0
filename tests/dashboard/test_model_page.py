import json
from dataclasses import replace
from itertools import pairwise

import onnx
import pytest
from playwright.sync_api import expect

from tests.commands import command, files_here
from tests.runtime.handmade import HOST, adder, write
from tests.support import normal, parse

HOSTILE = "<script>alert(1)</script>"
LONG_NAME = "/encoder" + "_and_its_layers" * 6 + "/LSTM"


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


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    """Two gears of an LSTM, whose 200 steps do 100 times the arithmetic of the product after it."""
    folder = tmp_path_factory.mktemp("recurrent")
    model = parse(
        """g (float[200,b,8] x) => (float[1,b,512] y) {
            all, h = LSTM <hidden_size = 128> (x, w, r)
            a = MatMul(h, v)
            y = Sin(a)
        }""",
        w=normal(1, 512, 8) / 9,
        r=normal(1, 512, 128) / 9,
        v=normal(128, 512),
    )
    for node, name in zip(model.graph.node, [LONG_NAME, "product", "sine"], strict=True):
        node.name = name
    onnx.save(model, folder / "m.onnx")
    options = ["--no-verify", "--dim", "b=1,3", "--option", 'pin={"sine": "framework"}']
    command("compile", folder / "m.onnx", "-o", folder / "m.kiln", *options)
    command("inspect", folder / "m.kiln", "--html", "-o", folder / "m.html")
    return folder


def test_a_loops_body_counts_as_often_as_it_runs(recurrent):
    trace = recurrent / "trace.json"
    arguments = ["--trace", trace, "--seconds", 0, "--threads", 1, "--json"]
    tasks = command("bench", recurrent / "m.kiln", *arguments).json["tasks"]
    step = max((task for task in tasks if task["executions"] == 200), key=lambda t: t["flops"])
    assert step["sources"] == [LONG_NAME]
    assert step["gflops"] * 1e9 * step["seconds"] == pytest.approx(200 * 2 * 128 * 512)
    assert {task["executions"] for task in tasks if "product" in task["sources"]} == {1}
    spans = [event for event in json.loads(trace.read_text())["traceEvents"] if "dur" in event]
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(spans))


def test_every_gear_ranks_its_layers_by_time(recurrent, page):
    page.goto((recurrent / "m.html").as_uri())
    for suffix, batch in [("", 1), ("-2", 3)]:
        expect(page.locator(f"#profile{suffix} + p")).to_contain_text(f"x [200, {batch}, 8]")
        layers = page.locator(f"#profile{suffix} + p + .rows tbody tr")
        expect(layers.first).to_be_visible()
        expect(layers.first).to_contain_text(LONG_NAME)
        times = [*map(float, layers.locator("[data-label=ms]").all_inner_texts())]
        assert len(times) >= 3 and times == sorted(times, reverse=True)


@pytest.mark.parametrize("width", [320, 375, 800, 1280])
def test_names_reasons_and_tensors_are_on_screen(recurrent, page, width):
    page.set_viewport_size({"width": width, "height": 700})
    page.goto((recurrent / "m.html").as_uri())
    expect(page.get_by_text("pinned to the framework")).to_be_visible()
    expect(
        page.locator("#gear-1 .label", has_text="1.").first.locator("span").first
    ).to_be_visible()
    tensors = page.locator("#gear-1 figure + .rows tbody tr")
    assert tensors.count() == page.locator("#gear-1 .plan rect").count()
    expect(tensors.first).to_contain_text("kB")
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate(
        "[...document.querySelectorAll('html, .scroll')].every(e => e.scrollWidth <= e.clientWidth)"
    )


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
