"""The molecule example as two processes, joined by `jax.distributed` on loopback."""

import socket

import numpy as np

from tests.example_runs import energy, finish, has_plot, history, start

ARGUMENTS = ["molecule", "He", "--walkers=16", "--burn_in=2", "--evaluation_steps=3"]
# In float32, sums taken in another order would in time turn a Metropolis decision.
ENVIRONMENT = {"JAX_ENABLE_X64": "1", "JAX_ENABLE_COMPILATION_CACHE": "0"}


def run_pair(folder, *arguments):
    """What process 0 prints."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        joined = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num_processes=2", *arguments]
    pair = [start(folder, *ARGUMENTS, *joined, f"--process_id={i}", **ENVIRONMENT) for i in range(2)]
    try:
        first, second = map(finish, pair)
    finally:
        for process in pair:
            process.kill()
    assert "energy" not in second
    return first


def test_two_processes_give_the_results_of_one(tmp_path):
    alone = finish(start(tmp_path, *ARGUMENTS, "--steps=8", "--output=one", **ENVIRONMENT))
    run_pair(tmp_path, "--steps=4", "--output=two")
    together = run_pair(tmp_path, "--steps=8", "--output=two", "--resume")
    assert "resuming after step 4" in together
    np.testing.assert_allclose(history(tmp_path / "two", 8), history(tmp_path / "one", 8), rtol=1e-9)
    np.testing.assert_allclose(energy(together), energy(alone), rtol=0, atol=1.5e-6)  # as printed
    assert has_plot(tmp_path / "two")
