"""Operands on which fast arithmetic goes wrong unless it is guarded. Channels are last."""

import numpy as np


def _box(random, shape):
    """Return the index of a random box, with all channels or only some."""
    starts = [random.integers(size) for size in shape]
    box = [slice(s, s + random.integers(1, n + 1)) for s, n in zip(starts, shape, strict=True)]
    return (*box[:-1], box[-1] if random.random() < 0.4 else slice(None))


def _huge(random):
    return random.choice([-1, 1]) * 10 ** random.uniform(0.3, random.choice([2, 9]))


def hole(random, x):
    x[_box(random, x.shape)] = 0


def marker(random, x):
    x[_box(random, x.shape)] = _huge(random)


def plateau(random, x):
    box = x[_box(random, x.shape)]
    box[...] = box.reshape(-1, box.shape[-1])[0]


def faint_region(random, x):
    x[_box(random, x.shape)] /= _huge(random)


def outliers(random, x):
    x[random.random(x.shape) < 10 ** random.uniform(-4, -0.5)] *= _huge(random)


def zeros(random, x):
    x[random.random(x.shape) > 10 ** random.uniform(-2, 0)] = 0


def huge_feature(random, x):
    x[..., random.integers(x.shape[-1], size=random.integers(1, 3))] *= _huge(random)


def uneven_features(random, x):
    x *= np.exp(random.standard_normal(x.shape[-1]) * random.uniform(0, 3))


def uneven_pixels(random, x):
    x *= np.exp(random.standard_normal((*x.shape[:-1], 1)) * random.uniform(0, 3))


def one_sign(random, x):
    np.abs(x, out=x)


def rectified(random, x):
    np.maximum(x - random.uniform(0, 1), 0, out=x)


def pruned(random, w):
    w[random.random(w.shape) < 10 ** random.uniform(-2, -0.2)] = 0


def ignored_feature(random, w):
    w[random.random(len(w)) < 0.5, ..., random.integers(w.shape[-1])] = 0


_OF_BOTH = [outliers, huge_feature, uneven_features, one_sign, hole]
_OF_INPUTS = [*_OF_BOTH, marker, plateau, faint_region, zeros, uneven_pixels, rectified]
_OF_WEIGHTS = [*_OF_BOTH, pruned, ignored_feature]


def _spoilt(random, shape, faults):
    x = random.standard_normal(shape)
    for fault in faults:
        fault(random, x)
    return x.astype(np.float32)


def inputs(random, *shape):
    return _spoilt(random, shape, random.choice(_OF_INPUTS, random.integers(1, 3)))


def weights(random, *shape):
    """Return `[filter, *taps, channel]`. Half are ordinary, so that the fast methods do run."""
    return _spoilt(random, shape, random.choice(_OF_WEIGHTS, random.integers(2)))


def integers(random, *shape):
    largest = random.choice([1, 3, 20])
    return random.integers(-largest * random.integers(2), largest + 1, shape).astype(np.float32)


def worst_error(result, exact, terms):
    """Return the largest error over the sum of the magnitudes of that result's own terms."""
    return np.max(np.abs(result - exact) / np.maximum(terms, 1e-100), initial=0)
