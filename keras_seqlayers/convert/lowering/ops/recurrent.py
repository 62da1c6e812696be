"""TensorFlow's three block LSTM ops, and its block GRU."""

from keras_seqlayers.convert.errors import RefusedError
from keras_seqlayers.convert.lowering.ops.table import op, require
from keras_seqlayers.convert.symbolic import build, sizes
from keras_seqlayers.convert.symbolic.build import apply
from keras_seqlayers.convert.symbolic.constants import scalar
from keras_seqlayers.convert.symbolic.patterns import uncast
from keras_seqlayers.convert.symbolic.recurrence import GATES, LSTM
from keras_seqlayers.convert.symbolic.values import ABSENT, Value, give_name


def _lstm(x: Value, *inputs: Value, use_peephole: bool, name: str, **options: object) -> LSTM:
    c, h, w, wci, wcf, wco, b = inputs
    rows, columns = sizes.known(w.shape)
    if not (rows and columns and columns % 4 == 0 and rows >= columns // 4):
        raise RefusedError(f"its weights cannot have the shape {(rows, columns)}")
    units = columns // 4
    vectors = [(b, columns), *((peephole, units) for peephole in (wci, wcf, wco) if use_peephole)]
    require(all(v.shape == (size,) for v, size in vectors), "its weights do not fit each other")
    require(c.rank == h.rank == 2, "its state is not a pair of matrices")
    for state in c, h:
        sizes.same(state.shape[0], x.shape[0])
    h, c = (build.sized(state, 1, units) for state in (h, c))
    weights = (w, *(vector for vector, _ in vectors))
    options["go_backwards"] = False
    return LSTM(build.sized(x, -1, rows - units), h, c, ABSENT, weights, options, name)


def _clip(cell_clip: float) -> float | None:
    return cell_clip if cell_clip > 0 else None


@op("LSTMBlockCell")
def lstm_cell(
    x: Value, *inputs: Value, forget_bias: float, cell_clip: float, use_peephole: bool, name: str
) -> list[Value]:
    require(x.rank == 2, "its input is not a matrix")
    options = {"forget_bias": forget_bias, "cell_clip": _clip(cell_clip), "gate_order": "icfo"}
    cell = _lstm(x, *inputs, use_peephole=use_peephole, name=name, **options)
    return [cell.result(index) for index in range(len(GATES))]


def _sequence(
    operands: tuple[Value, ...], use_peephole: bool, name: str, **options: object
) -> list[Value]:
    steps, x, *inputs = operands
    require(x.rank == 3 and steps.rank == 0, "its input is not (time, batch, features)")
    lstm = _lstm(_swap(x, name), *inputs, use_peephole=use_peephole, name=name, **options)
    count, most = scalar(steps), x.shape[0]
    if isinstance(count, int):
        fits = 0 <= count <= (most if isinstance(most, int) else count)
        require(fits, f"its seq_len_max, {count}, is not between 0 and the number of steps")
    if count != most:
        lstm = lstm.but(lengths=uncast(steps))
    return [_swap(give_name(lstm.result(index), name), name) for index in range(len(GATES))]


def _swap(x: Value, name: str) -> Value:
    return give_name(build.swap(x), f"{name}/transpose")


@op("BlockLSTM")
def block_lstm(
    *inputs: Value, forget_bias: float, cell_clip: float, use_peephole: bool, name: str
) -> list[Value]:
    options = {"forget_bias": forget_bias, "cell_clip": _clip(cell_clip), "gate_order": "icfo"}
    return _sequence(inputs, use_peephole, name, **options)


@op("BlockLSTMV2")
def block_lstm_v2(*inputs: Value, cell_clip: float, use_peephole: bool, name: str) -> list[Value]:
    options = {"forget_bias": 0.0, "cell_clip": _clip(cell_clip), "gate_order": "ifco"}
    return _sequence(inputs, use_peephole, name, **options)


@op("GRUBlockCell")
def gru_cell(x: Value, h: Value, w_ru: Value, w_c: Value, b_ru: Value, b_c: Value) -> list[Value]:
    def dense(state: Value, kernel: Value, bias: Value) -> Value:
        return apply("add", build.make("matmul", build.concatenate([x, state], 1), kernel), bias)

    units, gates = w_c.shape[1], apply("sigmoid", dense(h, w_ru, b_ru))
    reset, update = build.cut(gates, 1, 0, units), build.cut(gates, 1, units, None)
    candidate = apply("tanh", dense(apply("multiply", h, reset), w_c, b_c))
    kept = apply("multiply", update, apply("subtract", h, candidate))
    return [reset, update, candidate, apply("add", kept, candidate)]
