"""When a batch size is worth the second that XLA takes to compile for it, in a TensorFlow graph."""

import uuid

import tensorflow as tf

from keras_seqlayers.types import Tensor

# A rough price of one uncompiled step in microseconds, and the total that repays a compilation.
_A_STEP, _PRODUCTS_A_MICROSECOND, _WORTH_COMPILING = 300, 5_000, 3_000_000
_LATEST_BATCH, _REPEATS = -1, -2  # keys of the table beside the sizes


def is_worth_compiling(
    batch: Tensor, rows: Tensor, steps: Tensor, weights: int, is_fixed: bool
) -> Tensor:
    """Counts this call. A size is warm once it comes again and again, or has cost enough.

    Args:
        rows: The size that would be compiled for `batch`.
        is_fixed: Whether the graph has one shape only, so that a second call is sign enough.
    """
    # A table and not a variable, since the graph can own one without its being tracked or saved.
    table = tf.raw_ops.MutableHashTableV2(
        key_dtype=tf.int64, value_dtype=tf.int64, shared_name=uuid.uuid4().hex
    )
    batch, rows, steps = (tf.cast(size, tf.int64) for size in (batch, rows, steps))
    keys, zero = tf.stack([rows, _LATEST_BATCH, _REPEATS]), tf.zeros((), tf.int64)
    found = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=keys, default_value=zero)
    cost, latest, repeats = tf.unstack(found, 3)
    repeats = tf.where(batch == latest, repeats + 1, zero)
    cost += steps * (_A_STEP + batch * weights // _PRODUCTS_A_MICROSECOND)
    cost = tf.where(repeats >= (1 if is_fixed else 2), zero + _WORTH_COMPILING, cost)
    values = tf.stack([cost, batch, repeats])
    with tf.control_dependencies(
        [tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=keys, values=values)]
    ):
        return cost >= _WORTH_COMPILING
