"""Ops on the values where implementations part: zeros, extremes, exact ties and narrow dtypes.

The ops of a group share one graph, so that each group compiles once.
"""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.convert.oracle import Written, bare, compiled, normal

raw = tf.raw_ops
INTEGERS = ["int8", "uint8", "int16", "int32"]
MAGNITUDES = {
    "float32": [0, 1e-18, 1e-8, 0.1, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 4.5, 6, 9, 20, 100, 2**24, 1e18],
    "float16": [0, 1e-3, 0.1, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 6, 9, 20, 2048, 3e4],
}


def edges(dtype):
    if dtype in MAGNITUDES:
        positive = np.array([*MAGNITUDES[dtype], np.inf])
        return np.concatenate([positive, -positive, [np.nan]]).astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    numbers = [low, low + 1, -100, -7, -2, -1, 0, 1, 2, 3, 7, 100, high // 2 + 2, high - 1, high]
    return np.array([n for n in numbers if n >= low], dtype)


def pairs(dtype):
    return np.array(list(itertools.product(edges(dtype), repeat=2)), dtype).T


def each(names, *operands, **options):
    """The result of each op, by name. The operands go to its first parameters."""
    results = {}
    for name in names.split():
        op = getattr(raw, name)
        parameters = op.__wrapped__.__code__.co_varnames
        results[name] = op(**dict(zip(parameters, operands, strict=False)), **options)
    return results


def ways_to_run(model):
    """For speed, Torch is never compiled and JAX, which compiles each op anyway, never eager."""
    backend = keras.backend.backend()
    if backend != "jax":
        yield "eager", lambda arrays: model(bare(arrays))
    if backend != "torch":
        yield "traced", compiled(model)
    if backend == "tensorflow":
        model.compile(jit_compile=True)
        yield "XLA", lambda arrays: model.predict_on_batch(bare(arrays))


def check(function, *arrays, rtol=None, dynamic=1):
    """Compares the named results of `function` by relative error, and reports all that differ."""
    names = []

    def listed(*inputs):
        results = function(*inputs)
        names.extend(results)
        # A backend that widens a narrow result must not hand the extra digits to the next op.
        return [y if y.dtype.is_floating else tf.cast(y, tf.int32) for y in results.values()]

    graph, faults = Written(listed, *arrays, dynamic=dynamic), []
    expected = graph.expected()
    for way, run in ways_to_run(graph.imported(batch_first=False)):
        for name, got, want in zip(names, keras.tree.flatten(run(arrays)), expected, strict=True):
            got = keras.ops.convert_to_numpy(got)
            assert (got.shape, got.dtype) == (want.shape, want.dtype), (way, name)
            relative, floor = {"float32": (2e-5, 1e-37), "float16": (4e-3, 1e-4)}.get(
                want.dtype.name, (0, 0)
            )
            relative = relative if rtol is None else rtol
            same = np.isclose(got.astype(float), want.astype(float), relative, floor, True)
            if way == "XLA" and name.startswith(("Max", "Min")):  # TensorFlow has XLA skip NaN
                same |= np.isnan(want)
            if not same.all():
                inputs = [x[~same][:4] for x in arrays if x.shape == want.shape]
                faults.append(f"{way} {name}{inputs}: {got[~same][:4]}, not {want[~same][:4]}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("dtype", MAGNITUDES)
def test_functions_of_one_float(dtype):
    names = (
        "Abs Neg Sign Square Sqrt Rsqrt Reciprocal Exp Expm1 Log Log1p Floor Ceil Round Sin "
        "Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Erf Erfc Sigmoid Relu Relu6 "
        "Softplus Softsign LeakyRelu IsNan IsInf IsFinite"
    )

    def function(x):
        # TensorFlow computes these as exp(x) - 1, which is exact only relative to 1.
        shifted = {name: y + 3 for name, y in each("Elu Selu", x).items()}
        return each(names, x) | shifted | {"Cast": tf.cast(x, tf.bool)}

    check(function, edges(dtype))


@pytest.mark.parametrize("dtype", MAGNITUDES)
def test_functions_of_two_floats(dtype):
    names = (
        "AddV2 Sub Mul RealDiv DivNoNan MulNoNan Xdivy Xlogy FloorDiv TruncateDiv FloorMod Pow "
        "Maximum Minimum SquaredDifference Atan2 Equal NotEqual Less LessEqual Greater GreaterEqual"
    )
    check(lambda x, y: each(names + " Mod" * (dtype == "float32"), x, y), *pairs(dtype))


@pytest.mark.parametrize("dtype", MAGNITUDES)
def test_rounding_the_quotient_by_a_constant(dtype):
    def function(x):
        results = {}
        for divisor in (0.1, -0.3, 7.0, 41.0):
            y = tf.constant(divisor, dtype)
            found = each("FloorDiv TruncateDiv FloorMod", x, y) | each("Floor Ceil Round", x / y)
            found["Cast"] = tf.cast(x / y, tf.int32)
            found["frames"] = tf.floor((x - 5) / y + 1)
            results |= {f"{name} {divisor}": result for name, result in found.items()}
        return results

    check(function, np.concatenate([np.arange(-99, 99) / 10, np.arange(400)]).astype(dtype), rtol=0)


def test_erfc_keeps_its_digits_in_the_tail():
    check(lambda x: each("Erfc", x), np.linspace(-4, 9, 500, dtype="float32"))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_functions_of_integers(dtype):
    signed = dtype != "uint8"

    def function(x, y):
        # TensorFlow raises on a division by zero, and the lowest number by -1 has no quotient.
        divisor = tf.where(tf.equal(y, 0) | (y < 0) & (x < -x.dtype.max), tf.ones_like(y), y)
        return {
            **each("Square Relu Relu6" + " Abs Neg Sign" * signed, x),
            "Relu6 that wraps": raw.Relu6(features=x) * y // 7,
            **each("AddV2 Sub Mul Maximum Minimum Equal Less GreaterEqual", x, y),
            **each("FloorDiv FloorMod Div TruncateDiv", x, divisor),
            **each("Mod TruncateMod" * (dtype == "int32"), x, divisor),
            **each("SquaredDifference" * (dtype == "int32"), x, y),
            **each("Round" * (dtype == "int32"), x),
            **each("Pow" * signed, x, y % 5),
            **{f"Cast {to}": tf.cast(x, to) for to in [*INTEGERS, "bool", "float32"]},
        }

    check(function, *pairs(dtype))


@pytest.mark.parametrize("dtype", [*INTEGERS, *MAGNITUDES])
def test_reductions(dtype):
    def function(x):
        top = tf.math.top_k(ordered := tf.where(tf.equal(x, x), x, tf.zeros_like(x)), 2)
        return {
            **each("Sum Mean Prod Max Min Cumsum Cumprod", x, 1),
            **{f"{name} of nothing": y for name, y in each("Max Min", x[:, :0], 1).items()},
            **each("ArgMax ArgMin", ordered, 1),
            "TopK": top.values,
            "TopK's indices": top.indices,
        }

    check(function, pairs(dtype).T)


@pytest.mark.parametrize("dtype", [*INTEGERS, "float16"])
def test_long_sums(dtype):
    x = np.random.default_rng(0).uniform(0, 20 if dtype == "float16" else 2**31, (3, 300))
    x = x.astype(dtype) if dtype == "float16" else x.astype("int64").astype(dtype)
    names = "Sum Mean" if dtype == "float16" else "Sum Mean Prod Cumsum Cumprod"
    check(lambda x: each(names, x, 1), x, dynamic=2)


def test_products_of_integers_keep_every_digit():
    def function(x, y):
        return {
            "MatMul": raw.MatMul(a=x[0], b=y[0], transpose_b=True),
            "BatchMatMulV2": raw.BatchMatMulV2(x=x, y=y[0], adj_x=True),
            "Conv2D": tf.nn.conv2d(x[None], y[:2, :2, :, None], 1, "SAME"),
            **{e: tf.einsum(e, x, y) for e in ("bij,bkj->kbi", "bii,bij->j", "...j,...j->...")},
        }

    check(function, *np.random.default_rng(0).integers(-(2**14), 2**14, (2, 3, 4, 4), "int32"))


@pytest.mark.parametrize(("old", "new"), [((26, 14), (22, 46)), ((4, 30), (43, 59))])
def test_nearest_neighbours_where_a_position_falls_on_an_edge(old, new):
    def function(x):
        return {
            f"{corners=} {centres=}": raw.ResizeNearestNeighbor(
                images=x, size=new, align_corners=corners, half_pixel_centers=centres
            )
            for corners, centres in ((False, False), (True, False), (False, True))
        }

    check(function, normal(1, *old, 1), dynamic=3)


def test_constants_are_folded_as_tensorflow_computes_them():
    def function(x):
        # Only scalars are folded: a float array is a weight.
        results = {}
        for a, b in [(0.5, 0.1), (-0.9, 0.3), (1.0, 0.0), (7, -2), (-(2**31), 3)]:
            found = each("FloorDiv TruncateDiv FloorMod Mod", tf.constant(a), tf.constant(b))
            results |= {f"{name} {a} {b}": x * tf.cast(y, x.dtype) for name, y in found.items()}
        return results | {"Sum": x * tf.cast(tf.reduce_sum(np.int8([100, 100])), x.dtype)}

    check(function, np.float32([1]))
