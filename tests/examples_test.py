"""Runs the examples as a user does. Their accuracy takes minutes, and is in docs/operators.md."""

import re
import time

import pytest

from tests.example_runs import QUICK, energy, finish, has_plot, start


def test_pinn(tmp_path):
    output = finish(start(tmp_path, "pinn", "--dimensions=3", "--steps=2500", "--batch=32"))
    assert float(output.splitlines()[-1].removeprefix("relative L2 error ")) < 0.05
    assert has_plot(tmp_path / "runs/pinn")


def test_molecule(tmp_path):
    arguments = ["H2", "--steps=150", "--walkers=256", "--burn_in=10", "--evaluation_steps=40"]
    mean, error = energy(finish(start(tmp_path, "molecule", *arguments)))
    assert abs(mean + 1.174476) < 0.015  # Hartree-Fock is 0.04 off
    assert 0 < error < 0.005
    assert has_plot(tmp_path / "runs/H2")


def test_spins_go_on_after_a_kill_as_if_there_had_been_none(tmp_path):
    arguments = ["spins", "--ring=6", "--rank=8", "--steps=200", "--checkpoint_every=40", *QUICK]
    whole = energy(finish(start(tmp_path, *arguments)))
    assert whole[0] == pytest.approx(-1 - 13**0.5 / 2, rel=0.01)
    assert has_plot(tmp_path / "runs/ring6")

    arguments.append("--output=killed")
    with start(tmp_path, *arguments) as process:
        while process.poll() is None and not any(p.name.isdigit() for p in tmp_path.glob("killed/*/*")):
            time.sleep(0.01)
        process.kill()
    output = finish(start(tmp_path, *arguments, "--resume"))
    assert 0 < int(re.search(r"resuming after step (\d+)", output)[1]) < 200
    assert energy(output) == whole

    assert "is for ring6 of rank 8" in finish(start(tmp_path, *arguments, "--resume", "--j2=1"), status=1)


@pytest.mark.parametrize(
    "arguments, message", [(["--atoms=H 0 0"], "Write --atoms as"), (["He", "--spin=1"], "cannot have")]
)
def test_bad_flags_are_explained(tmp_path, arguments, message):
    assert message in finish(start(tmp_path, "molecule", *arguments), status=1)
