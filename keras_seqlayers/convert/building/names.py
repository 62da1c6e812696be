"""Names that every backend accepts, taken from the graph's."""

import re
from collections import Counter
from itertools import takewhile


class Names:
    """Hands out each name once."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._asked: Counter[str] = Counter()

    def claim(self, wish: str, fallback: str = "unnamed") -> str:
        name = stem = re.sub(r"[^A-Za-z0-9]+", "_", wish).strip("_") or fallback
        while name in self._taken:
            self._asked[stem] += 1
            name = f"{stem}_{self._asked[stem]}"
        self._taken.add(name)
        return name


def scope_of(name: str) -> str:
    """`"dense"` for `"dense/kernel"`. A name outside any scope stands for itself."""
    # Freezing in TensorFlow 2 names a variable after the op that reads it.
    name = name.partition("/ReadVariableOp")[0]
    return name.rpartition("/")[0] or name


def shared_scope(first: str, second: str) -> str:
    levels = zip(first.split("/")[:-1], second.split("/")[:-1], strict=False)
    return "/".join(level for level, _ in takewhile(lambda pair: pair[0] == pair[1], levels))
