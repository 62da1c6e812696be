"""Writes the models in this folder, which only TensorFlow 1 can make, with their outputs.

Needs Python 3.7, tensorflow==1.15.5 and protobuf<3.21. Usage: python write.py
"""

import os
import shutil
import tempfile

import numpy as np
import tensorflow as tf
from tensorflow.contrib import rnn

HERE = os.path.dirname(os.path.abspath(__file__))
rng = np.random.RandomState(0)
LENGTHS = np.array([5, 2, 4], "int32")


def lstm(x, lengths):
    y, _ = rnn.LSTMBlockFusedCell(3)(tf.transpose(x, [1, 0, 2]), None, tf.float32, lengths)
    return tf.transpose(y, [1, 0, 2])


def training():
    """An iterator, both kinds of batch norm and dropout behind a flag, a loss and an optimiser."""
    shapes = ([None, None, 2, 1], [None], [None, None])
    batches = tf.data.Iterator.from_structure((tf.float32, tf.int32, tf.int32), shapes)
    images, lengths, labels = batches.get_next()
    flag = tf.placeholder(tf.bool, [], "is_training")
    x = tf.layers.conv2d(images, 4, [1, 2])
    x = tf.layers.batch_normalization(x, momentum=0.9, training=flag, name="fused")
    x = tf.layers.dropout(lstm(tf.squeeze(x, [2]), lengths), 0.25, training=flag)
    x = tf.layers.batch_normalization(x, momentum=0.8, scale=False, training=flag, name="unfused")
    logits = tf.layers.dense(x, 2)
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(None, labels, logits))
    tf.summary.scalar("loss", loss)
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss, var_list=tf.trainable_variables()[-2:])
    return (
        [images, lengths],
        [rng.randn(3, 5, 2, 1).astype("float32"), LENGTHS],
        logits,
        {flag: False},
    )


def always_training():
    """Batch norm built with `training=True`, as Estimators do. Its twin gives the outputs."""
    x = tf.placeholder(tf.float32, [None, None, 2, 3], "x")

    def network(is_training):
        y = tf.layers.batch_normalization(x, momentum=0.9, training=is_training, name="fused")
        y = tf.contrib.layers.batch_norm(
            y, 0.7, updates_collections=None, is_training=is_training, fused=False, scope="inline"
        )
        return tf.layers.batch_normalization(
            y[..., 0], axis=2, momentum=0.8, training=is_training, name="unfused"
        )

    with tf.variable_scope("net"):
        tf.identity(network(True), "y")
    with tf.variable_scope("net", reuse=True):
        return [x], [rng.randn(3, 5, 2, 3).astype("float32")], network(False), {}


def partitioned_v1():
    """Uneven partitions, looked up by both strategies, in the old format and in two shards."""
    ids = tf.placeholder(tf.int32, [None, None], "ids")
    rows = []
    for device, strategy in enumerate(["mod", "div"]):
        with tf.device(f"/cpu:{device}"):
            table = tf.get_variable(strategy, [8, 2], partitioner=tf.fixed_size_partitioner(3))
        rows.append(tf.nn.embedding_lookup(table, ids, strategy))
    return [ids], [np.arange(8, dtype="int32").reshape(2, 4)], tf.concat(rows, -1, "y"), {}


def wrapped_cell():
    """Every dropout of DropoutWrapper, per step and variational, on a keep probability."""
    x = tf.placeholder(tf.float32, [None, None, 2], "x")
    keep = tf.placeholder(tf.float32, name="keep")
    first = rnn.DropoutWrapper(rnn.LSTMBlockCell(2), keep, keep, keep)
    second = rnn.DropoutWrapper(rnn.LSTMBlockCell(3), 1.0, keep, 1.0, True, 2, tf.float32)
    y, _ = tf.nn.dynamic_rnn(rnn.MultiRNNCell([first, second]), x, dtype=tf.float32)
    return [x], [rng.randn(3, 5, 2).astype("float32")], tf.identity(y, "y"), {keep: 1.0}


def write_checkpoint(build, version=2):
    folder = os.path.join(HERE, build.__name__)
    shutil.rmtree(folder, ignore_errors=True)
    os.mkdir(folder)
    config = tf.ConfigProto(device_count={"CPU": 2})
    with tf.Graph().as_default(), tf.Session(config=config) as session:
        inputs, arrays, output, constants = build()
        for variable in tf.global_variables():
            variable.load(rng.uniform(0.2, 1, variable.shape.as_list()), session)
        saver = tf.train.Saver(
            write_version=version, sharded=version == 1, save_relative_paths=True
        )
        saver.save(session, os.path.join(folder, "model"), 7, strip_default_attrs=True)
        feeds = {tensor: arrays[index] for index, tensor in enumerate(inputs)}
        np.savez(os.path.join(folder, "io"), *arrays, y=session.run(output, {**feeds, **constants}))


def write_estimator_export():
    """A tagger that takes words and gives the names of tags, through lookup tables."""

    def model(features, mode):
        words = tf.contrib.lookup.index_table_from_tensor(["a", "b", "c"], num_oov_buckets=1)
        x = tf.nn.embedding_lookup(
            tf.get_variable("table", [4, 2]), words.lookup(features["words"])
        )
        logits = tf.layers.dense(lstm(x, features["lengths"]), 2)
        if mode == tf.estimator.ModeKeys.TRAIN:
            step = tf.assign_add(tf.train.get_global_step(), 1)
            return tf.estimator.EstimatorSpec(mode, loss=tf.reduce_sum(logits), train_op=step)
        names = tf.contrib.lookup.index_to_string_table_from_tensor(["in", "out"])
        tags = names.lookup(tf.argmax(logits, -1))
        return tf.estimator.EstimatorSpec(mode, {"logits": logits, "tags": tags})

    def receiver():
        features = {
            "words": tf.placeholder(tf.string, [None, None], "words"),
            "lengths": tf.placeholder(tf.int32, [None], "lengths"),
        }
        return tf.estimator.export.ServingInputReceiver(features, features)

    ids, folder = rng.randint(4, size=(3, 5)), os.path.join(HERE, "estimator")
    batch = {"words": np.array(list("abcd"))[ids], "lengths": LENGTHS}
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        estimator = tf.estimator.Estimator(model, scratch)
        estimator.train(lambda: tf.data.Dataset.from_tensors(batch), steps=1)
        shutil.copytree(estimator.export_saved_model(scratch, receiver).decode(), folder)
    logits = tf.contrib.predictor.from_saved_model(folder)(batch)["logits"]
    np.savez(os.path.join(folder, "io"), ids, LENGTHS, y=logits)


if __name__ == "__main__":
    for case in (training, always_training, wrapped_cell):
        write_checkpoint(case)
    write_checkpoint(partitioned_v1, version=1)
    write_estimator_export()
