"""Every use of Keras that is not public API. The tests run it on the oldest and newest Keras."""

# ruff: noqa: F401

from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.losses.loss import scale_loss_for_distribution, unscale_loss_for_distribution
from keras.src.models.functional import Functional

from keras_seqlayers.internals.graphs import (
    OUTER_TRAINING_WINS,
    KerasNode,
    check_inputs,
    declared_inputs,
    flat_inputs,
    graph_of,
    input_structure,
    keras_sequential,
    node_of,
    output_structure,
    pack_outputs,
    run_graph,
    set_symbolic_mask,
    source_of,
    standard_inputs,
    symbolic_mask,
)
from keras_seqlayers.internals.layers import (
    NO_MASKS,
    REPEATS_EDGES,
    DropoutCell,
    attention_window,
    cudnn_lstm,
    has_cudnn,
    is_dry_run,
    lambda_output_shape,
    lambda_takes_mask,
    set_untracked,
    sublayers,
    training_in_context,
    twin,
    variant,
    without_masks,
)
from keras_seqlayers.internals.stack import (
    GraphRun,
    Prediction,
    Scoring,
    TrainingStep,
    jax_training_step,
    keeping_weights,
    past_compile_loss,
    prepare_to_raise,
    running_calls,
    running_graphs,
    running_prediction,
    scoring_model,
)
from keras_seqlayers.internals.training import (
    CompileLoss,
    CompileMetrics,
    Epochs,
    Hooks,
    Stack,
    can_assign,
    cloned_from,
    direction_of,
    dry_run,
    logits_of,
    refuse_legacy_format,
    replace_scoring,
    score,
    set_direction,
    set_logits,
    state_of_step,
)
