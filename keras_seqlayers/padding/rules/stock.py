"""The rest of Keras's layers: those for rows alone, and those for which there is no rule."""

from keras_seqlayers.padding.plan.steps import Needs, Site, Step, rule


@rule(
    layers="""AdaptiveAveragePooling1D AdaptiveAveragePooling2D AdaptiveAveragePooling3D
    AdaptiveMaxPooling1D AdaptiveMaxPooling2D AdaptiveMaxPooling3D MelSpectrogram STFTSpectrogram
    AugMix AutoContrast CenterCrop ContrastLimitedAdaptiveHistogramEqualization Equalization
    MaxNumBoundingBoxes RandAugment RandomColorDegeneration RandomColorJitter RandomContrast
    RandomCrop RandomElasticTransform RandomErasing RandomFlip RandomGaussianBlur
    RandomPerspective RandomRotation RandomSharpness RandomShear RandomTranslation RandomZoom
    Resizing TextVectorization GRUCell LSTMCell SimpleRNNCell StackedRNNCells"""
)
def whole_rows(site: Site) -> Step:
    """These treat each row by itself, but in a way that depends on its size."""
    layouts = [spec.layout for spec in site.specs if spec.layout.is_padded]
    if any(layout.timelines or layout.batch_axis != 0 for layout in layouts):
        raise site.refusal("what it computes depends on the padded length")
    return Step([layouts[0].rows_only(rank) for rank in site.ranks], needs=Needs.NOTHING)


@rule(
    layers="""RandomBrightness RandomGrayscale RandomHue RandomInvert RandomPosterization
    RandomSaturation Solarization Hashing HashedCrossing IntegerLookup StringLookup
    CategoryEncoding"""
)
def each_pixel_or_token(site: Site) -> Step:
    layout, mode = site.x.layout, getattr(site.op, "output_mode", "int")
    if not layout.timelines:
        return whole_rows(site)
    if mode not in ("int", "one_hot") or len(site.specs) > 1:
        raise site.refusal(
            "its `output_mode` combines the steps of a row, or it has several inputs"
        )
    added = [None] * (site.ranks[0] - layout.rank)
    return Step([layout.select([*range(layout.rank), *added])], needs=Needs.NOTHING)


@rule(layers="CutMix MixUp Mosaic")
def across_rows(site: Site) -> Step:
    raise site.refusal("it mixes the rows of a padded batch", "Apply it before the data is padded.")


def unclassified(site: Site) -> Step:
    raise site.refusal("this release of keras-seqlayers has no rule for it")
