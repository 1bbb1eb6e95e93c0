import numpy as np

from tests.ops_harness import assert_fails, check_sizes, model_of
from tests.support import assert_same, build, check, normal


def parts(numbers):
    return np.stack([numbers.real, numbers.imag], -1)


def test_transforms_of_every_kind_of_length_match_numpy():
    model = model_of(
        "double[a,b,2] x, double[a,b,1] real, int64 n",
        """forward = DFT(x, n)
        back = DFT<inverse=1>(x, n)
        half = DFT<onesided=1>(real, n)
        whole = DFT<onesided=1, inverse=1>(x, n)
        down = DFT(real, "", 0)""",
    )
    with build(model) as compiled:
        for rows, held, n in [(5, n, n) for n in (1, 2, 7, 17, 64, 400, 429, 1009)] + [
            (1, 9, 30),
            (9, 30, 9),
        ]:
            x = normal(rows, held, 2, dtype=np.float64)
            z = x[..., 0] + 1j * x[..., 1]
            wanted = {
                "forward": parts(np.fft.fft(z, n)),
                "back": parts(np.fft.ifft(z, n)),
                "half": parts(np.fft.rfft(z.real, n)),
                "whole": np.fft.irfft(z, n)[..., None],
                "down": parts(np.fft.fft(z.real, axis=0)),
            }
            feeds = {"x": x, "real": x[..., :1], "n": np.array(n)}
            assert_same(compiled.run(feeds), wanted, 1e-13)
        assert_fails(compiled, feeds | {"n": np.array(0)}, "DFT.*not positive")


def test_short_time_transform():
    model = model_of(
        "float[n,t,1] x, float[w] window",
        """windowed = STFT(x, 5, window)
        plain = STFT<onesided=0>(x, 3, "", 16)""",
    )
    check_sizes(model, {"n": 2, "t": 100, "w": 20}, {"n": 1, "t": 16, "w": 16})


def test_mel_weights():
    model = model_of(
        "int64 bands, int64 length, float low, float high",
        "y = MelWeightMatrix(bands, length, 16000, low, high)",
    )
    cases = [(80, 400, 0, 8000), (8, 16, 0, 4000), (20, 512, 125, 7600)]
    feeds = (
        {"bands": np.array(b), "length": np.array(n)}
        | {"low": np.array(low, np.float32), "high": np.array(high, np.float32)}
        for b, n, low, high in cases
    )
    check(model, *feeds)
