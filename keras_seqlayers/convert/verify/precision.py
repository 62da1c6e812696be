"""Float32 at its full precision. On a GPU, every backend multiplies with 10 bits by default."""

import contextlib
from collections.abc import Iterator

import keras
import tensorflow as tf


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        match keras.backend.backend():
            case "tensorflow":
                allow = tf.config.experimental.enable_tensor_float_32_execution
                restore.callback(allow, tf.config.experimental.tensor_float_32_execution_enabled())
                allow(False)
            case "jax":
                import jax

                restore.enter_context(jax.default_matmul_precision("highest"))
            case "torch":
                import torch

                for library in torch.backends.cuda.matmul, torch.backends.cudnn:
                    restore.callback(setattr, library, "allow_tf32", library.allow_tf32)
                    library.allow_tf32 = False
        yield
