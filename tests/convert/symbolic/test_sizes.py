import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_seqlayers.convert.symbolic import sizes

pytestmark = pytest.mark.one_backend

BATCH, TIME = sizes.symbol("x", 0), sizes.symbol("x", 1)
OPERATORS = [
    *((f, f) for f in (operator.add, operator.sub, operator.mul)),
    (lambda a, b: a // (b * b + 1),) * 2,
    (lambda a, b: (a + b) % 3,) * 2,
    (sizes.maximum, max),
    (sizes.minimum, min),
    (sizes.less, operator.lt),
    (sizes.equal, operator.eq),
]
expressions = st.recursive(
    st.sampled_from(["batch", "time", -2, 0, 1, 3]),
    lambda inner: st.tuples(st.sampled_from(OPERATORS), inner, inner),
    max_leaves=7,
)


def evaluate(expression, side, **values):
    if not isinstance(expression, tuple):
        return values.get(expression, expression)
    functions, *operands = expression
    return functions[side](*(evaluate(operand, side, **values) for operand in operands))


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(expressions, st.integers(0, 6), st.integers(0, 6))
def test_simplifying_never_changes_a_value(expression, batch, time):
    size = evaluate(expression, 0, batch=BATCH, time=TIME)
    expected = evaluate(expression, 1, batch=batch, time=time)
    values = {sizes.as_atom(BATCH): batch, sizes.as_atom(TIME): time}
    assert sizes.substitute(size, values) == expected
    assert sizes.least(size) <= expected


def test_equal_sizes_are_seen_to_be():
    assert (BATCH * (TIME - 1) * 6) // (TIME * 3 - 3) == BATCH * 2
    assert sizes.minimum(TIME, sizes.maximum(1, TIME)) == TIME
    assert sizes.quotient(BATCH * TIME + 1, TIME) is None
