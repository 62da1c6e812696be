"""Starts the command, as `keras-seqlayers` or as `python -m keras_seqlayers`."""

import io
import sys

from keras_seqlayers import cli


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the output's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    # Or JAX draws initial weights in the background, on top of the memory that the real ones take.
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
