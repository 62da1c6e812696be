"""The settings of the `keras-seqlayers` command that Keras and its backends read only once.

Importing the package imports Keras, and Python does that before it runs any function of ours. So
the package imports this module first.
"""

import logging
import os
import sys
from pathlib import Path


def _is_the_command() -> bool:
    program, *arguments = sys.argv or [""]
    if program == "-m":  # Python is still looking for the module
        return sys.orig_argv[-len(arguments) - 1].removeprefix("-m") == __package__
    return Path(program).stem == "keras-seqlayers"


if _is_the_command():
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # its notice ignores the log level
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    # A GPU would not be faster here, and its reduced precision can fail the check.
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", JAX_PLATFORMS="cpu", KERAS_TORCH_DEVICE="cpu")
