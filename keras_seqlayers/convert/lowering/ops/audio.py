"""Spectrograms and cepstra, as products with small fixed tables.

An FFT kernel would be shorter, but Keras's does not export to ONNX.
"""

import numpy as np

from keras_seqlayers.convert.lowering.ops.table import integer, op, require
from keras_seqlayers.convert.symbolic import build, sizes
from keras_seqlayers.convert.symbolic.build import apply
from keras_seqlayers.convert.symbolic.constants import constant
from keras_seqlayers.convert.symbolic.values import Value

Complex = tuple[Value, Value]  # the real and the imaginary part

# A few bytes of attributes must not ask for gigabytes of tables.
_LONGEST_WINDOW, _MOST_BANDS = 2**20, 2**12
_QUIETEST_BAND = 1e-12


@op("AudioSpectrogram")
def spectrogram(x: Value, *, window_size: int, stride: int, magnitude_squared: bool) -> Value:
    """From (samples, channels) to (channels, frames, bins), with a periodic Hann window."""
    require(x.rank == 2, "its input is not (samples, channels)")
    require(2 <= window_size <= _LONGEST_WINDOW, f"its window is not from 2 to {_LONGEST_WINDOW}")
    require(0 < stride < 2**31, "its stride is not a positive 32-bit number")
    exponent = (window_size - 1).bit_length()
    window = np.zeros(2**exponent)
    window[:window_size] = np.sin(np.pi * np.arange(window_size) / window_size) ** 2

    # JAX and ONNX lose the shapes of empty tensors, so there is always a frame to work on.
    count = sizes.maximum(x.shape[0] - window_size + stride, 0) // stride
    samples = build.pad(build.swap(x), [(0, 0), (0, window_size)])
    starts = apply("multiply", build.arange(sizes.maximum(count, 1)), stride)
    grid = np.arange(window.size).reshape(-1, 2 ** (exponent // 2)).T
    offsets = constant(grid % window_size)
    places = apply("add", build.reshape(starts, (*starts.shape, 1, 1)), offsets)
    power = build.cut(_power_spectrum(build.take(samples, places, 1), window, grid), 1, 0, count)
    return power if magnitude_squared else _root(power)


def _power_spectrum(frames: Value, window: np.ndarray, grid: np.ndarray) -> Value:
    """Cooley and Tukey's transform in two passes, for frames whose samples lie as in `grid`.

    For 512 samples its matrices take 6 kB, where that of a single pass would take 1 MB.
    """
    (rows, columns), bins = grid.shape, window.size // 2 + 1
    row, column, kept = np.arange(rows), np.arange(columns), np.arange(rows // 2 + 1)

    # A constant's spectrum is known. Computing it would lift empty bins far above `Mfcc`'s floor.
    level = build.reduce("mean", frames, (2, 3), keep=True)
    of_level = np.fft.fft(window)[column[:, None] + columns * kept]
    ripple = apply("multiply", apply("subtract", frames, level), _table(window[grid]))

    parts = _real_times("matmul", ripple, _turns(column, column, columns))
    real, imaginary = _times("multiply", parts, _turns(row, column, window.size))
    parts = _times("matmul", (_turned(real), _turned(imaginary)), _turns(row, kept, rows))
    pairs = zip(parts, _real_times("multiply", level, of_level), strict=True)
    power = _turned(apply("add", *(apply("square", apply("add", *pair)) for pair in pairs)))
    return build.cut(build.reshape(power, (*frames.shape[:2], of_level.size)), 2, 0, bins)


def _turns(times: np.ndarray, frequencies: np.ndarray, period: int) -> np.ndarray:
    return np.exp(-2j * np.pi * np.outer(times, frequencies) / period)


def _real_times(product: str, x: Value, table: np.ndarray) -> Complex:
    return apply(product, x, _table(table.real)), apply(product, x, _table(table.imag))


def _times(product: str, parts: Complex, table: np.ndarray) -> Complex:
    (a, b), (c, d) = (_real_times(product, part, table) for part in parts)
    return apply("subtract", a, d), apply("add", b, c)


def _turned(grids: Value) -> Value:
    return build.move_axis(grids, 2, 3)


@op("Mfcc")
def cepstrum(
    power: Value,
    sample_rate: Value,
    *,
    lower_frequency_limit: float,
    upper_frequency_limit: float,
    filterbank_channel_count: int,
    dct_coefficient_count: int,
) -> Value:
    """The cosine transform of the logarithms of the magnitudes in mel bands."""
    bands, count = filterbank_channel_count, dct_coefficient_count
    require(power.rank == 3, "its input is not (channels, frames, bins)")
    require(1 <= bands <= _MOST_BANDS, f"its filterbank does not have 1 to {_MOST_BANDS} channels")
    require(1 <= count <= bands, f"it asks for {count} coefficients of {bands} filterbank channels")
    require(
        sample_rate.op == "constant", "its sample rate is computed, so give that in `constants`"
    )
    rate = integer(sample_rate, "sample rate")
    loudness = _in_mel_bands(power, rate, lower_frequency_limit, upper_frequency_limit, bands)
    logarithms = apply("log", apply("maximum", loudness, _QUIETEST_BAND))
    cosines = _turns(np.arange(bands) + 0.5, np.arange(count), 2 * bands).real
    return _each_frame(logarithms, _table(np.sqrt(2 / bands) * cosines))


def _in_mel_bands(power: Value, rate: int, low: float, high: float, bands: int) -> Value:
    """The sums of magnitudes under triangles that are evenly spaced in mel."""
    bins = sizes.known(power.shape)[2] or 0
    require(bins > 1, "it needs a known number of bins, at least 2, so give a shape in `inputs`")
    require(rate > 0, f"its sample rate is {rate}")
    require(0 <= low < high, f"its frequencies run from {low:g} to {high:g} Hz")
    hertz = rate / 2 / (bins - 1)
    require(
        high / hertz < bins,
        f"its frequencies reach {high:g} Hz, which a sample rate of {rate} does not hold, so "
        "TensorFlow gives only zeros. Check the rate",
    )
    used = np.arange(int(low / hertz + 1.5), int(high / hertz) + 1)
    if not used.size:  # the limits lie between two bins
        return apply("multiply", build.cut(power, 2, 0, 1), _table(np.zeros(bands)))
    mel, limits = (np.log1p(f / 700) for f in (used * hertz, np.array([low, high])))
    # Band k peaks at k, and each bin lies between two peaks. Only those two weights are stored.
    above, rise = np.divmod(np.interp(mel, limits, [0, bands + 1])[:, None], 1)
    distance = apply("subtract", constant(above), build.arange(bands))
    slopes = (
        apply("multiply", build.cast(apply("equal", distance, side), "float32"), _table(weights))
        for side, weights in enumerate([rise, 1 - rise])
    )
    magnitudes = _root(build.cut(power, 2, int(used[0]), int(used[-1]) + 1))
    return _each_frame(magnitudes, apply("add", *slopes))


def _each_frame(x: Value, matrix: Value) -> Value:
    """Exported to ONNX, a `matmul` would fail where there are no frames."""
    return build.make("einsum", x, matrix, equation="cfi,io->cfo")


def _root(x: Value) -> Value:
    """A square root whose gradient is finite in silence."""
    is_zero = build.cast(apply("equal", x, 0), x.dtype)
    return apply("subtract", apply("sqrt", apply("add", x, is_zero)), is_zero)


def _table(numbers: np.ndarray) -> Value:
    return constant(numbers, "float32")
