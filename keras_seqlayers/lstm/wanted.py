"""What the accelerators may leave undone."""

from typing import NamedTuple

NO_SECOND_ORDER = (
    "BlockLSTM's accelerator has no gradient of a gradient. To compute one, call "
    "`keras_seqlayers.use_accelerators(False)` first."
)


class Wanted(NamedTuple):
    """What the caller will ask of a result."""

    gradients: bool = True  # only a hint: without it they take longer
    sequence: bool = True  # without it, the steps' `h` may be None
    final_c: bool = True  # without it, the final state's `c` may be None
