"""How a custom layer can say what it does with time, in place of being tried on random rows.

The layer gets a method `padding_rule(self, site)`, which returns what one of these functions does
for that `site`. A stated rule is believed, so test the layer once with `check_padding`.
"""

from keras_seqlayers.padding.plan.alignment import packed, require_axes
from keras_seqlayers.padding.plan.steps import Call, Fill, Needs, Site, Step
from keras_seqlayers.padding.plan.timelines import Layout
from keras_seqlayers.types import Tensor

__all__ = ["each_step", "real_steps_first"]


def each_step(site: Site) -> Step:
    """The rule of a layer that computes each step's output from that step alone.

    Args:
        site: The argument of `padding_rule`. The layer must take one sequence,
            (batch, time, ...), and return outputs that start with the same two axes.

    Returns:
        What `padding_rule` is to return.

    Example:
        >>> class Square(keras.Layer):
        ...     def call(self, x):
        ...         return x * x
        ...
        ...     def padding_rule(self, site):
        ...         return padding_rules.each_step(site)
        >>> model = Sequential([keras.Input((None, 1)), Square()])
        >>> model.predict([[[1.0], [2.0]], [[3.0]]], verbose=0)[1].tolist()
        [[9.0]]
    """
    return Step(_outputs(site, _input(site), True), Call.with_masks, needs=Needs.NOTHING)


def real_steps_first(site: Site, *, return_sequences: bool) -> Step:
    """The rule of a layer that is right if a row has its real steps first, and zeros after them.

    The layer gets its rows in that form, wherever the padding lay. If its `call` has a `mask`
    argument, it gets their (batch, time) mask too, or None if the rows have no padding.

    Args:
        site: The argument of `padding_rule`. The layer must take one sequence, (batch, time, ...).
        return_sequences: Whether its outputs have the input's steps. If not, they have no time.

    Returns:
        What `padding_rule` is to return.

    Example:
        >>> class Total(keras.Layer):
        ...     def call(self, x):
        ...         return keras.ops.sum(x, axis=1)
        ...
        ...     def padding_rule(self, site):
        ...         return padding_rules.real_steps_first(site, return_sequences=False)
        >>> model = Sequential([keras.Input((None, 1)), Total()])
        >>> model.predict([[[1.0], [2.0]], [[5.0]]], verbose=0).tolist()
        [[3.0], [5.0]]
    """
    layout = packed(site, _input(site), [1])
    gives = _outputs(site, layout, return_sequences)
    if not layout.timelines:
        return Step(gives, needs=Needs.NOTHING)

    def run(call: Call) -> Tensor:
        takes_mask = "mask" in site.op.call_signature_parameters
        return call.with_masks(**{"mask": call.run.keras_mask(layout)} if takes_mask else {})

    return Step(gives, run, {site.x: layout}, Fill.ZEROS)


def _input(site: Site) -> Layout:
    if site.x.layout.is_nested or any(spec.layout.timelines for spec in site.specs[1:]):
        raise site.refusal(
            "its `padding_rule` covers only one sequence with one time axis, and its input is not "
            "such a sequence",
            "If you remove that method, the layer is checked on random inputs instead.",
        )
    require_axes(site, site.x, 0, [1])
    return site.x.layout


def _outputs(site: Site, given: Layout, have_steps: bool) -> list[Layout]:
    leading = given.axes[: 1 + have_steps]
    if any(rank < len(leading) for rank in site.ranks):
        raise site.refusal("its `padding_rule` names axes that its output lacks", "Correct that.")
    return [Layout((*leading, *[None] * (rank - len(leading)))) for rank in site.ranks]
