"""A list of steps over named tensors: the saved form of a piece of a graph.

    {"inputs": ["x0"],
     "steps": [{"op": "softmax", "inputs": ["x0"], "outputs": ["v1"], "params": {"axis": 2}}],
     "outputs": ["v1"]}

A loop's or a cond's step also has `"blocks"`: programs that can see every name outside them.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from keras import tree

from keras_seqlayers.runtime.dimensions import resolve
from keras_seqlayers.runtime.kernels import KERNELS
from keras_seqlayers.types import Tensor

Program = dict[str, Any]


def all_steps(program: Program) -> Iterator[dict[str, Any]]:
    """The steps of a program and of the blocks within it."""
    for step in program["steps"]:
        yield step
        for block in step.get("blocks", ()):
            yield from all_steps(block)


def check(program: Program) -> None:
    for step in all_steps(program):
        if step["op"] not in KERNELS:
            raise ValueError(
                "`program` has an op that this release does not know. If a later release saved the "
                f"model, upgrade keras-seqlayers. Received: op={step['op']!r}"
            )


def run(program: Program, outer: Mapping[str, Tensor], *inputs: Tensor) -> list[Tensor]:
    """The program's outputs, given the named tensors around it and its inputs."""
    tensors = {**outer, **dict(zip(program["inputs"], inputs, strict=True))}
    for step in program["steps"]:
        params = {key: resolve(value, tensors) for key, value in step["params"].items()}
        if "blocks" in step:
            params["blocks"] = [functools.partial(run, block, tensors) for block in step["blocks"]]
        results = KERNELS[step["op"]](*(tensors[name] for name in step["inputs"]), **params)
        tensors.update(zip(step["outputs"], tree.flatten(results), strict=True))
    return [tensors[name] for name in program["outputs"]]
