"""A tensor of the model that is being built, with the mask that the file's Keras gave it.

Keras 3 passes masks on by other rules. So here no tensor carries one, and a layer that used its
mask is handed it.
"""

from dataclasses import dataclass
from functools import cached_property

from keras import KerasTensor

from keras_seqlayers.runtime.padded_steps import PaddedSteps


@dataclass(frozen=True, eq=False)
class Flow:
    """A tensor whose masked steps are put right only once a layer reads them.

    Attributes:
        tensor: It is right at real steps, which is all that a recurrent layer reads.
        mask: The one that the file's Keras passed on with it.
        padding: Empty if `tensor` is exact and has no Keras mask. Otherwise the further inputs of
            the `PaddedSteps` layer that makes it so: where its real steps lie, and maybe a state.
        repeat: That layer's argument.
    """

    tensor: KerasTensor
    mask: KerasTensor | None = None
    padding: tuple[KerasTensor, ...] = ()
    repeat: str | None = None

    @cached_property
    def exact(self) -> KerasTensor:
        """Right at every step, and with no Keras mask."""
        return (
            PaddedSteps(self.repeat)([self.tensor, *self.padding]) if self.padding else self.tensor
        )

    @property
    def is_masked_in_place(self) -> bool:
        return not self.padding or self.padding[0] is self.mask

    def as_output(self) -> KerasTensor:
        """With its mask, for the loss."""
        if self.mask is None or not 1 < self.mask.ndim < self.tensor.ndim:
            return self.exact
        return PaddedSteps(keep_mask=True)([self.exact, self.mask])
