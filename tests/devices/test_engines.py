"""Training under each backend's own engine equals training on one device."""

import os
import socket
import subprocess
import sys

import keras
import numpy as np
import pytest

from tests.devices import training
from tests.lstm.reference import assert_close

# Each engine, with its number of processes.
ENGINES = {
    "jax": [("data_parallel", 1)],
    "tensorflow": [("multi_worker_mirrored", 2)],
    "torch": [("distributed_data_parallel", 2), ("torch_compile", 1)],
}
ENVIRONMENT = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "-1"}


def free_ports(count):
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in servers]
    for server in servers:
        server.close()
    return ports


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "workers"), ENGINES[keras.backend.backend()])
def test_training_equals_one_device(engine, workers, tmp_path):
    ports, paths = free_ports(workers), [tmp_path / f"{rank}.npz" for rank in range(workers)]
    processes = [
        subprocess.Popen(
            [sys.executable, training.__file__, engine, path]
            + ([str(number) for number in (rank, *ports)] if workers > 1 else []),
            env=os.environ | ENVIRONMENT,
        )
        for rank, path in enumerate(paths)
    ]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0] * workers
    finally:
        for process in processes:
            process.kill()

    expected, untrained = training.alone().get_weights(), training.make_model().get_weights()
    assert not any(map(np.array_equal, expected, untrained))
    for path in paths:
        assert_close(list(np.load(path).values()), expected)
