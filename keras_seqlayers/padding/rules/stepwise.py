"""Layers and ops that treat each step by itself."""

from typing import Any

from keras import tree

from keras_seqlayers import internals
from keras_seqlayers.padding.plan.alignment import align, aligned
from keras_seqlayers.padding.plan.steps import Call, Fill, Needs, Site, Step, rule, unchanged
from keras_seqlayers.padding.plan.stock import is_stock_activation
from keras_seqlayers.padding.plan.timelines import Layout
from keras_seqlayers.padding.rules.reductions import softmax_over

_OVER_THE_LAST_AXIS = ("softmax", "log_softmax")


@rule(
    layers="""Identity InputLayer ActivityRegularization ELU LeakyReLU ReLU Dropout AlphaDropout
    GaussianDropout GaussianNoise SpatialDropout1D SpatialDropout2D SpatialDropout3D""",
)
def each_entry(site: Site) -> Step:
    return unchanged(site)


@rule(layers="PReLU Normalization Rescaling Discretization")
def each_entry_by_position(site: Site) -> Step:
    """Their numbers may differ along any axis, so steps have to be in their places."""
    layout = Layout(site.x.layout.home.axes)
    if getattr(site.op, "output_mode", "int") != "int":
        return site.planner.by_trial(site)
    return Step([layout], takes={site.x: layout}, needs=Needs.NOTHING)


@rule(layers="Activation")
def activation(site: Site) -> Step:
    function = site.op.activation
    if not is_stock_activation(function) or function.__name__ in ("glu", "sparsemax"):
        return site.planner.by_trial(site)
    is_softmax = function.__name__ in _OVER_THE_LAST_AXIS
    return softmax_over(site, [site.x.rank - 1]) if is_softmax else unchanged(site)


@rule(
    ops="""Abs Absolute Add Arctan BitwiseAnd BitwiseInvert BitwiseNot BitwiseOr BitwiseXor Cast
    Ceil Celu Clip ConvertToTensor Copy Cos Cosh DivideNoNan Elu Equal Erf Erfc Exp Exp2 Expm1
    Floor FullLike Gelu Greater GreaterEqual HardShrink HardSigmoid HardSilu HardTanh Isfinite
    Isinf Isnan LeakyRelu Less LessEqual LogSigmoid Logaddexp LogicalAnd LogicalNot LogicalOr
    LogicalXor Maximum Minimum Mish Multiply NanToNum Negative NotEqual OnesLike ReLU Relu Relu6
    Round SaturateCast Selu Sigmoid Sign Silu Sin Sinh SoftShrink Softplus Softsign SparsePlus
    SparseSigmoid Square Squareplus StopGradient Subtract Tan Tanh TanhShrink Threshold Trunc
    Where ZerosLike Arcsinh"""
)
def broadcast(site: Site, fill: Fill = Fill.FINITE) -> Step:
    rank = max(spec.rank for spec in site.specs)
    if type(site.op).__name__ == "Where" and len(site.args) + len(site.kwargs) == 1:
        raise site.refusal("it lists positions")
    alignment = align(site, list(aligned(site.specs, rank).items()))
    return Step(
        [alignment.layout(range(rank))], takes=alignment.takes, fill=fill, needs=alignment.needs
    )


@rule(
    ops="""Divide TrueDivide FloorDivide Mod Fmod Reciprocal Log Log10 Log1p Log2 Sqrt Rsqrt Cbrt
    Power FloatPower Hypot Arctan2"""
)
def broadcast_away_from_zero(site: Site) -> Step:
    return broadcast(site, Fill.ONES)


@rule(layers="Add Subtract Multiply Average Maximum Minimum")
def merge(site: Site) -> Step:
    """These give an input of lower rank its missing axes after the batch."""
    specs = tree.flatten(site.args[0])
    rank = max(spec.rank for spec in specs)
    alignment = align(site, [(spec, [0, *range(rank - spec.rank + 1, rank)]) for spec in specs])
    # With masks, Keras's own leave out an input's masked steps. Those are not real either way.
    return Step([alignment.layout(range(rank))], takes=alignment.takes, needs=alignment.needs)


@rule(layers="Dense TernaryDense")
def over_the_last_axis(site: Site) -> Step:
    layout, last = site.x.layout, site.x.rank - 1
    if layout.batch_axis == last:
        raise site.refusal("it combines the rows of a padded batch with one another")
    if last not in layout.timelines:
        return unchanged(site)
    return sees_zeros(site, layout.home.select([*range(last), None]))


def sees_zeros(site: Site, result: Layout) -> Step:
    """For a call that takes one length only, and so has no unpadded form."""
    takes = {spec: spec.layout.home for spec in site.specs}
    return Step([result], takes=takes, fill=Fill.ZEROS)


@rule(layers="SpectralNormalization")
def spectral(site: Site) -> Step:
    """It rescales its layer's kernel, and then calls that layer."""
    inner = site.planner.plan(site.op.layer, site.args, {}, site.known_outputs)

    def run(call: Call) -> Any:
        def protected(_: object) -> object:
            return inner(call.run, call.values, call.training)

        return call(op=internals.without_masks(call.site.op, layer=protected))

    return Step(inner.gives, run, needs=inner.step.needs)
