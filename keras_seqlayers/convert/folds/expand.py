"""Spells out in plain ops whatever could not become a layer."""

from collections import defaultdict

from keras_seqlayers.convert.symbolic import build
from keras_seqlayers.convert.symbolic.build import apply
from keras_seqlayers.convert.symbolic.constants import uniform
from keras_seqlayers.convert.symbolic.recurrence import (
    CS,
    FINAL_C,
    FINAL_H,
    LSTM,
    H,
    Loop,
    dropout_factors,
    lstm_result,
)
from keras_seqlayers.convert.symbolic.traits import is_random
from keras_seqlayers.convert.symbolic.values import ABSENT, Value, walk


def draw_outside_conds(outputs: list[Value]) -> list[Value]:
    """Takes the drawing out of a cond, whose branches can hold no layer.

    Before: cond(dropout(x), ...)
    After:  cond(x * factors, ...), with factors = dropout(ones) outside
    """

    def draw(value: Value) -> Value | None:
        if not is_random(value) or not value.scopes:
            return None
        return apply("multiply", value.args[0], dropout_factors(value))

    return build.rewrite(outputs, draw)


def share_draws(outputs: list[Value]) -> list[Value]:
    """One dropout for all masks of a kind. Keras's recurrent layers draw one for each gate.

    Before: dropout(ones(shape)), dropout(ones(shape))
    After:  masks[0], masks[1], with masks = dropout(ones(2, *shape))
    """
    kinds = defaultdict(list)
    for value in walk(outputs):
        if is_random(value) and uniform(value.args[0]) == 1:
            kinds[value.altered(name="")].append(value)
    replacements: dict[Value, Value] = {}
    for masks in (masks for masks in kinds.values() if len(masks) > 1):
        drawn = dropout_factors(masks[0], [len(masks)])
        replacements |= {mask: build.take(drawn, index, 0) for index, mask in enumerate(masks)}
    return build.rewrite(outputs, replace=replacements)


def spell_out(outputs: list[Value]) -> list[Value]:
    """Writes in kernels the LSTMs and normalisations that no layer took.

    Before: batch_norm(x, gamma, beta, mean, variance)
    After:  (x - mean) * (gamma * rsqrt(variance + epsilon)) + beta
    """
    return build.rewrite(outputs, _in_kernels)


def _in_kernels(value: Value) -> Value | None:
    if value.op == "batch_norm":
        x, gamma, beta, mean, variance = value.args
        scale = apply("multiply", gamma, apply("rsqrt", apply("add", variance, value["epsilon"])))
        return apply("add", apply("multiply", apply("subtract", x, mean), scale), beta)
    if found := lstm_result(value, "lstm_cell"):
        return _step(found[0])[found[1]]
    if found := lstm_result(value):
        return _scan(*found)
    return None


def _initial(lstm: LSTM) -> list[Value]:
    zeros = build.full((lstm.x.shape[0], lstm.units), 0, lstm.x.dtype)
    return [zeros if state is ABSENT else state for state in (lstm.h, lstm.c)]


def _step(cell: LSTM) -> list[Value]:
    """TensorFlow's seven results."""
    (h, c), (w, b, *peepholes), units = _initial(cell), cell.weights, cell.units
    z = apply("add", build.make("matmul", build.concatenate([cell.x, h], 1), w), b)

    def block(gate: str, state: Value | None = None) -> Value:
        start = cell.options["gate_order"].index(gate) * units
        total = build.cut(z, 1, start, start + units)
        if peepholes and state:
            total = apply("add", total, apply("multiply", state, peepholes["ifo".index(gate)]))
        return total

    i = apply("sigmoid", block("i", c))
    f = apply("sigmoid", apply("add", block("f", c), cell.options["forget_bias"]))
    ci = apply("tanh", block("c"))
    cs = apply("add", apply("multiply", i, ci), apply("multiply", f, c))
    if clip := cell.options["cell_clip"]:
        cs = apply("maximum", apply("minimum", cs, clip), -clip)
    o, co = apply("sigmoid", block("o", cs)), apply("tanh", cs)
    return [i, cs, f, o, ci, co, apply("multiply", o, co)]


def _scan(lstm: LSTM, index: int) -> Value:
    loop, steps = Loop(f"{lstm.value.key}:{min(index, H)}", lstm.name), lstm.x.shape[1]
    h, c = (loop.state(number, state) for number, state in enumerate(_initial(lstm)))
    backwards = lstm.options["go_backwards"]
    x = build.swap(build.flip(lstm.x, 1) if backwards else lstm.x)
    results = _step(lstm.but(x=loop.element(x), h=h, c=c))
    updates, output = {h: results[H], c: results[CS]}, results[min(index, H)]
    if lstm.lengths is not ABSENT:
        time = loop.element(build.flip(build.arange(steps), 0)) if backwards else loop.counter
        real = apply("less", time, build.cast(lstm.lengths, "int32"))
        real = build.expand(real, real.rank)
        updates = {state: apply("where", real, new, state) for state, new in updates.items()}
        output = apply("where", real, output, 0)
    (final_h, final_c), (stacked,) = loop.scan(steps, updates, [output])
    return {FINAL_H: final_h, FINAL_C: final_c}.get(index) or build.swap(stacked)
