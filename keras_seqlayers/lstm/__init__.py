"""The recurrence: its equations, its backward pass and its accelerators."""

from keras_seqlayers.lstm.accelerators import run, use_accelerators
from keras_seqlayers.lstm.accelerators.limits import Needs
from keras_seqlayers.lstm.equations import Cell, Gates, State
from keras_seqlayers.lstm.portable import run_with_gates

__all__ = ["Cell", "Gates", "Needs", "State", "run", "run_with_gates", "use_accelerators"]
