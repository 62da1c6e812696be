"""Starts the `keras-seqlayers` command.

This lies outside the package because importing the package imports Keras, and with it
TensorFlow, which reads these settings only once.
"""

import io
import logging
import os
import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # its notice ignores the log level
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    # A GPU would not be faster here, and its reduced precision can fail the check.
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", JAX_PLATFORMS="cpu", KERAS_TORCH_DEVICE="cpu")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the output's encoding
        sys.stdout.reconfigure(errors="backslashreplace")

    from keras_seqlayers import cli

    # Or JAX draws initial weights in the background, on top of the memory that the real ones take.
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    return cli.main(argv)
