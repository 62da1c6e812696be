"""Tags: their shape, and what their names in BIO or BIOES say about entities."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_seqlayers.padding import masks
from keras_seqlayers.types import Tensor, as_tensor

_MARKED = re.compile(r"([A-Z])(?:[-_](.*))?")


class Scheme:
    """The tags of a model, by id. A name with no prefix, such as `"<pad>"`, counts as `"O"`.

    Attributes:
        is_entity: For each tag, whether it is part of an entity.
        kinds: For each tag, a number that stands for its entity's type.
        continues: For each (from, to), whether the second tag goes on with the first's entity.
    """

    def __init__(self, names: Any) -> None:
        is_listed = isinstance(names, Sequence | np.ndarray) and not isinstance(names, str)
        if not (is_listed and len(names) and all(isinstance(name, str) for name in names)):
            raise ValueError(
                '`tags` must list the names of the tags by id, as ["O", "B-PER", "I-PER"] does. '
                f"Received: tags={names!r}"
            )
        self.names = list(map(str, names))
        self._prefixes, types = zip(*map(_parts, self.names), strict=True)
        self.is_entity, self.kinds = self._has("BIES"), np.unique(types, return_inverse=True)[1]
        if not self.is_entity.any():
            raise ValueError(
                '`tags` must have names in BIO or BIOES, such as "B-PER". For other tags, leave '
                'out the CRF\'s `tags`, and use the metric "accuracy". Received: '
                f"tags={self.names}"
            )
        is_same_kind = self.kinds[:, None] == self.kinds
        self.continues = self._has("BI")[:, None] & self._has("IE") & is_same_kind

    def _has(self, prefixes: str) -> np.ndarray:
        return np.isin(self._prefixes, list(prefixes))

    def allowed(self) -> list[np.ndarray]:
        """Which moves (from, to) may occur, which tags may be first, and which may be last."""
        may_start = ~self._has("IE")
        may_end = ~(self._has("BI") & self._has("ES").any())
        # A tag that no path can have shows that the names follow another scheme.
        is_begun = may_start | self.continues[self._has("B")].any(axis=0)
        is_ended = may_end | self.continues[:, self._has("E")].any(axis=1)
        for is_fine, prefix in (is_begun, "B"), (is_ended, "E"):
            if not is_fine.all():
                raise ValueError(
                    f"The tag {self.names[is_fine.argmin()]!r} could never occur, since `tags` has "
                    f"no {prefix} tag of its type. Add one, or leave out `tags`."
                )
        return [self.continues | (may_end[:, None] & may_start), may_start, may_end]


def _parts(name: str) -> tuple[str, str]:
    """The prefix and the type."""
    if (match := _MARKED.fullmatch(name)) is None:
        return "O", ""
    if match[1] not in "BIOES":
        raise ValueError(
            "`tags` must be in BIO or BIOES. For BILOU or BMES, rename L to E, U to S and M to I. "
            f"Received: the tag {name!r}"
        )
    return match[1], match[2] or ""


def checked_tags(name: str, tags: Any, like: Tensor) -> Tensor:
    """`tags` as a tensor of the (batch, time) shape that `like` starts with."""
    tags, shape = as_tensor(tags), tuple(like.shape)[:2]
    if tuple(tags.shape)[2:] == (1,):
        tags = ops.squeeze(tags, 2)
    if not masks.sizes_agree(tuple(tags.shape), shape):
        raise ValueError(
            f"`{name}` must have the id of a tag for each step, in the shape {shape}. "
            f"Received: {name}.shape={tuple(tags.shape)}"
        )
    return tags
