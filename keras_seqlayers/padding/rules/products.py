"""Products, each as an einsum. A sum over time needs only zeros at the padding."""

from collections.abc import Hashable, Sequence
from typing import Any

from keras_seqlayers.padding.plan.alignment import align
from keras_seqlayers.padding.plan.steps import Fill, Site, Spec, Step, rule
from keras_seqlayers.padding.plan.timelines import Layout, RowAxis, Timeline

Labels = Sequence[Hashable]


def _product(site: Site, operands: Sequence[tuple[Spec, Labels]], result: Labels) -> Step:
    alignment = align(site, operands)
    summed = [axis for label, axis in alignment.axes.items() if label not in result and axis]
    layout = alignment.layout(result)
    if any(isinstance(axis, RowAxis) for axis in summed) or (summed and layout.is_nested):
        return site.planner.by_trial(site)
    seen: dict[Spec, tuple[Any, ...]] = {}
    for spec, labels in operands:  # a tensor that comes twice can be moved only one way
        roles = tuple(
            alignment.axes[label] if spec.layout.axes[a] else None for a, label in enumerate(labels)
        )
        if seen.setdefault(spec, roles) != roles:
            return site.planner.by_trial(site)
    if any(isinstance(axis, Timeline) for axis in summed):
        return Step([layout], takes=alignment.takes, fill=Fill.ZEROS)
    fill = Fill.ONES if getattr(site.op, "normalize", False) else Fill.FINITE
    return Step([layout], takes=alignment.takes, fill=fill, needs=alignment.needs)


def _equation(site: Site, equation: str, specs: Sequence[Spec]) -> Step:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if not arrow:
        return site.planner.by_trial(site)

    def labels(term: str, rank: int) -> Labels:
        before, _, after = term.partition("...")
        return [*before, *range(len(before + after) - rank, 0), *after]

    operands = [(s, labels(term, s.rank)) for s, term in zip(specs, left.split(","), strict=True)]
    return _product(site, operands, labels(right, site.ranks[0]))


@rule(ops="Einsum")
def einsum(site: Site) -> Step:
    return _equation(site, site.op.subscripts, site.args)


@rule(layers="EinsumDense")
def einsum_dense(site: Site) -> Step:
    shape = tuple(site.op.kernel.shape)
    kernel = Spec(shape, site.x.dtype, Layout.plain(len(shape)))
    return _equation(site, site.op.equation, [site.x, kernel])


@rule(ops="Matmul")
def matmul(site: Site) -> Step:
    left, right = (*site.args, *site.kwargs.values())
    rows, columns = "i" * (left.rank > 1), "k" * (right.rank > 1)
    return _equation(site, f"...{rows}j,...j{columns}->...{rows}{columns}", [left, right])


@rule(layers="Dot")
def dot(site: Site) -> Step:
    specs, axes = site.args[0], site.op.axes
    operands, result = [], ["batch"]
    for index, spec in enumerate(specs):
        summed = (axes if isinstance(axes, int) else axes[index]) % spec.rank
        labels = ["sum" if axis == summed else f"{index} {axis}" for axis in range(1, spec.rank)]
        operands.append((spec, ["batch", *labels]))
        result += [label for label in labels if label != "sum"]
    return _product(site, operands, result if len(result) > 1 else [*result, "one"])
