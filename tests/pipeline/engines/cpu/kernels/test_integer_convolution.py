"""Random integer convolutions are exact, with each CPU's method and any number of threads."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest

from graphkiln.pipeline.engines.cpu.targets import TARGETS
from tests.amx_harness import use_tile_model
from tests.kernel_harness import TARGET, guarded
from tests.ops_harness import model_of
from tests.support import build, kernels, running

# Groups, and the channels and filters of each.
KINDS = [(1, 3, 24), (1, 64, 70), (1, 21, 9), (1, 130, 33), (2, 9, 40), (6, 4, 4), (5, 1, 2)]
KINDS += [(3, 1, 1), (24, 1, 1), (53, 1, 1), (64, 1, 1)]


@dataclass
class Layer:
    """A ConvInteger whose image has its channels last, so that it can be read where it lies."""

    x: np.ndarray
    zero: np.ndarray
    w: np.ndarray
    w_zero: np.ndarray
    group: int
    strides: list[int]
    dilations: list[int]
    pads: list[int]

    @classmethod
    def draw(cls, random, group, channels, filters):
        def any_bytes(dtype, *shape):
            return random.integers(0, 256, shape, np.uint8).view(dtype)

        rank = int(random.choice([1, 2, 2, 2, 3]))
        taps = random.choice([1, 2, 3, 3, 5, 7][: 8 - 2 * rank + 2 * (rank == 2)], rank)
        strides, dilations = random.choice([1, 1, 2, 3], (2, rank))
        pads = random.integers(0, 3, 2 * rank) * (random.random() < 0.4)
        sizes = (taps - 1) * dilations + random.integers(1, [300, 40, 7][rank - 1], rank)
        x_type = np.int8 if random.random() < 0.2 else np.uint8
        w = any_bytes(np.int8, group * filters, channels, *taps) >> int(random.choice([0, 0, 1, 3]))
        w_zero = any_bytes(np.int8) * np.int8(random.random() < 0.3)
        x = any_bytes(x_type, int(random.integers(1, 3)), *sizes, group * channels)
        spacing = strides.tolist(), dilations.tolist(), pads.tolist()
        return cls(x, any_bytes(x_type), w, w_zero, group, *spacing)

    @classmethod
    def for_winograd(cls, random, channels, filters):
        """The pixels and two filters are extreme, so that the transforms reach their bounds."""
        sizes = random.integers(21, 36, 2)
        x = random.choice(np.uint8([0, 255]), (2, *sizes, channels))
        x[1, :9] = 255
        w = random.integers(-128, 128, (filters, channels, 3, 3), np.int8)
        w[0, :112], w[0, 112:], w[1, :112], w[1, 112:] = -128, 0, 127, 0
        return cls(x, np.uint8(3), w, np.int8(0), 1, [1, 1], [1, 1], [0] * 4)

    def text(self, n):
        rank = len(self.strides)
        order = [0, rank + 1, *range(1, rank + 1)]
        spacing = f"strides={self.strides}, dilations={self.dilations}, pads={self.pads}"
        return f"""t{n} = Transpose<perm={order}>(x{n})
            y{n} = ConvInteger<group={self.group}, {spacing}>(t{n}, w{n}, z{n}, v{n})\n"""

    def sums(self):
        rank, taps = len(self.strides), self.w.shape[2:]
        margins = [(0, 0), *zip(self.pads[:rank], self.pads[rank:], strict=True), (0, 0)]
        x = np.pad(self.x.astype(float) - self.zero, margins)
        x = x.reshape(*x.shape[:-1], self.group, -1)
        w = (self.w.astype(float) - self.w_zero).reshape(self.group, -1, *self.w.shape[1:])
        total = 0
        for tap in itertools.product(*map(range, taps)):
            axes = zip(tap, taps, self.dilations, self.strides, x.shape[1:], strict=False)
            seen = [slice(t * d, size - (n - 1 - t) * d, s) for t, n, d, s, size in axes]
            total += np.einsum("...gc,gfc->...gf", x[(slice(None), *seen)], w[(..., *tap)])
        return np.moveaxis(total.reshape(*total.shape[:-2], -1), -1, 1)


def check_random_layers(seed, target):
    random = np.random.default_rng(seed)
    layers = [Layer.draw(random, *kind) for kind in KINDS]
    layers.append(Layer.for_winograd(random, *[(164, 70), (112, 48)][seed % 2]))
    inputs, constants, feeds = [], {}, {}
    for n, layer in enumerate(layers):
        shape = list(map(str, layer.x.shape))
        shape[n % 2] = f"free{n}" if n % 3 else shape[n % 2]
        inputs.append(f"{layer.x.dtype}[{','.join(shape)}] x{n}")
        constants |= {f"w{n}": layer.w, f"z{n}": layer.zero, f"v{n}": layer.w_zero}
        feeds[f"x{n}"] = guarded(layer.x, front=n % 4 == 3)
    body = "".join(layer.text(n) for n, layer in enumerate(layers))
    model = model_of(", ".join(inputs), body, **constants)
    with running(model, target, threads=1 + seed % 3) as compiled:
        results = compiled.run(feeds)
        used = set(kernels(compiled.description.gears[0]))
    assert used >= {"integer_convolution", "integer_depthwise"}
    is_direct = TARGETS[target].has("amx_int8") or TARGETS[target].architecture != "x86_64"
    assert ("integer_winograd" in used) != is_direct
    for n, layer in enumerate(layers):
        np.testing.assert_array_equal(results[f"y{n}"], layer.sums(), err_msg=layer.text(n))


@pytest.mark.parametrize(
    ("seed", "name"), [*enumerate([TARGET.name, "x86-64-v3", "x86-64-v3-vnni"])]
)
def test_sums_are_exact(seed, name):
    if not TARGETS[name].runs_here:
        pytest.skip(f"needs {name}")
    check_random_layers(seed, name)


@pytest.mark.parametrize(("seed", "name"), [(5, "graviton2"), (7, "graviton3")])
def test_sums_are_exact_on_arm(seed, name):
    check_random_layers(seed, name)


def test_sums_are_exact_on_the_model_of_the_tile_unit(monkeypatch):
    """What the tile unit leaves to vectors runs here as on a CPU without VNNI."""
    name = use_tile_model(monkeypatch)
    flags = (*TARGETS[name].flags, "-UHAS_AVX512_VNNI", "-DHAS_AVX512_VNNI=0")
    monkeypatch.setitem(TARGETS, name, replace(TARGETS[name], flags=flags))
    check_random_layers(3, name)


def test_sums_that_winograds_method_could_not_recover_are_left_to_the_direct_kernel():
    w = np.full((64, 116, 3, 3), -128, np.int8)
    with build(model_of("uint8[1,116,30,30] x", "y = ConvInteger(x, w)", w=w)) as compiled:
        y = compiled.run({"x": np.full((1, 116, 30, 30), 255, np.uint8)})["y"]
        assert "integer_convolution" in kernels(compiled.description.gears[0])
    assert (y == 116 * 9 * 255 * -128).all()
