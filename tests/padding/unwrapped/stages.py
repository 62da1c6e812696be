"""What may stand between a mask and a layer of ours, in a model with no wrapper."""

import keras
from keras import layers, ops

import keras_seqlayers as ksl


def dense(*args):
    return layers.Dense(2, *args, bias_initializer="ones")


def gated(h):
    gate = dense("sigmoid")(h)
    return gate * ksl.BlockLSTM(2)(h) + (1 - gate) * h


def nested(h):
    inner = keras.Input((None, 2))
    return keras.Model(inner, inner + dense()(inner))(h)


RIGHT = {
    "residual": lambda h: h + ksl.BlockLSTM(2)(h),
    "gated": gated,
    "concatenated": lambda h: ops.concatenate([h, ops.tanh(h)], -1),
    "stock_recurrent": lambda h: layers.GRU(2, return_sequences=True)(h),
    "stock_per_step": lambda h: layers.TimeDistributed(dense())(h),
    "pointwise": lambda h: layers.Conv1D(2, 1, bias_initializer="ones")(h),
    "stepwise_lambda": lambda h: layers.Lambda(lambda x: x + 1, lambda shape: shape)(h),
    "nested": nested,
}
REFUSED = {
    "Conv1D": lambda h: layers.Conv1D(2, 3, padding="same")(h),
    "MaxPooling1D": lambda h: layers.MaxPooling1D(2)(h),
    "Mean": lambda h: h - ops.mean(h, axis=1, keepdims=True),
    "GRU": lambda h: layers.GRU(2, return_sequences=True)(h + 1),
    "BatchNormalization": lambda h: layers.BatchNormalization()(h + 1),
}
