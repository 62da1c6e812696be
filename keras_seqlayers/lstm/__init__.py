"""The recurrence: its equations, its backward pass and its accelerators."""

from keras_seqlayers.lstm.accelerators import rules_out_xla, run, run_with_gates, use_accelerators
from keras_seqlayers.lstm.equations import Cell, Form, Gates, State
from keras_seqlayers.lstm.wanted import Wanted

__all__ = [
    "Cell",
    "Form",
    "Gates",
    "State",
    "Wanted",
    "rules_out_xla",
    "run",
    "run_with_gates",
    "use_accelerators",
]
