"""What a file may ask for. A few bytes can declare far more than any machine holds."""

import math
from collections.abc import Iterable

from keras_seqlayers.convert.errors import GraphImportError

MAX_NODES = 1_000_000  # counting a function's nodes once for each call
MAX_FUNCTION_DEPTH = 64
MAX_RANK = 32
MAX_UNSTORED_BYTES = 2**30  # of tensors whose shape the file gives, but not every value


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise GraphImportError(f"The graph has more than {MAX_NODES:,} nodes, which is the limit.")


class Allowance:
    """Adds up the tensors that a file declares without storing them, and refuses too many."""

    def __init__(self) -> None:
        self.spent = 0

    def spend(self, name: str, shape: Iterable[int], item_size: int) -> None:
        sizes = [int(size) for size in shape]
        self.spent += math.prod(max(size, 1) for size in sizes) * item_size
        if self.spent > MAX_UNSTORED_BYTES:
            raise GraphImportError(
                f"{name!r} declares a tensor of shape {tuple(sizes)}. Tensors that the file "
                f"declares but does not store have a limit of {MAX_UNSTORED_BYTES >> 30} GiB."
            )
