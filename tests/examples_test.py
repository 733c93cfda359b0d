"""Runs the examples as a user does. Their accuracy takes minutes, and is in docs/operators.md."""

import pathlib
import re
import shutil
import time

import pytest
from absl import app

from examples import _runs
from tests.example_runs import QUICK, energy, finish, has_plot, history, start

# What the examples of commit 744598d wrote in 3 steps with these flags, and their energy at a fourth step.
# The folder's absolute path is cut from Orbax's commit_success.txt notes; all else is as written.
RELEASED_RUNS = pathlib.Path(__file__).with_name("released_runs.zip")
TINY = ["--walkers=8", "--burn_in=2", "--evaluation_steps=1"]
ATOM, ATOM_ENERGY = ["molecule", "--atoms=H 0 0 0", *TINY], -0.549147
RING, RING_ENERGY = ["spins", "--ring=4", "--rank=2", *TINY], -0.760293


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "arguments, most", [(["--steps=2500"], 0.05), (["--optimizer=gauss_newton", "--steps=100"], 0.005)]
)
def test_pinn(tmp_path, arguments, most):
    output = finish(start(tmp_path, "pinn", "--dimensions=3", "--batch=32", *arguments))
    assert float(output.splitlines()[-1].removeprefix("relative L2 error ")) < most
    assert has_plot(tmp_path / "runs/pinn")


def test_burgers_goes_on_from_its_checkpoint(tmp_path):
    arguments = ["burgers", "--viscosity=0.2", "--width=8", "--batch=512"]
    finish(start(tmp_path, *arguments, "--steps=30"))
    folder = tmp_path / "runs/burgers"
    before = history(folder, 30)
    assert "resuming after step 30" in finish(start(tmp_path, *arguments, "--steps=50", "--resume"))
    errors = history(folder, 50)
    assert errors[:30] == before and errors[30] < errors[0] / 20 and errors[-1] < 2e-3
    assert has_plot(folder)


def test_plate(tmp_path):
    output = finish(start(tmp_path, "plate", "--steps=1000", "--batch=32"))
    assert float(output.splitlines()[-1].removeprefix("relative L2 error ")) < 0.02
    assert has_plot(tmp_path / "runs/plate")


def test_molecule(tmp_path):
    arguments = ["H2", "--steps=150", "--walkers=256", "--burn_in=10", "--evaluation_steps=40"]
    mean, error = energy(finish(start(tmp_path, "molecule", *arguments)))
    assert abs(mean + 1.174476) < 0.015  # Hartree-Fock is 0.04 off
    assert 0 < error < 0.005
    assert has_plot(tmp_path / "runs/H2")


def test_pairs_find_the_dimers_of_the_majumdar_ghosh_ring(tmp_path):
    arguments = ["spins", "--ring=6", "--j2=0.5", *QUICK]
    whole = energy(finish(start(tmp_path, *arguments, "--ansatz=pairs", "--steps=150")))
    assert whole[0] == pytest.approx(-3 * 0.75, abs=1e-3)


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


def test_a_released_molecule_resumes(tmp_path):
    shutil.unpack_archive(RELEASED_RUNS, tmp_path)
    folder = tmp_path / "runs/molecule"
    before = history(folder, 3)
    assert "resuming after step 3" in finish(start(tmp_path, *ATOM, "--steps=4", "--resume"))
    assert history(folder, 4) == [*before, pytest.approx(ATOM_ENERGY, abs=1e-4)]


def test_a_new_run_sets_the_old_one_aside_where_it_can_resume(tmp_path):
    shutil.unpack_archive(RELEASED_RUNS, tmp_path)
    folder = tmp_path / "runs/ring4"
    before, energies = contents(folder), history(folder, 3)
    assert "moved the earlier run to runs/ring4/earlier/1" in finish(start(tmp_path, *RING, "--steps=1"))
    aside = folder / "earlier/1"
    assert contents(aside) == before
    assert len(history(folder, 1)) == 1

    # What a kill leaves while Orbax removes the step before, and while it writes the next.
    for step, lost in [("2", "_CHECKPOINT_METADATA"), ("4.orbax-checkpoint-tmp", "commit_success.txt")]:
        remains = shutil.copytree(aside / "checkpoints/3", aside / "checkpoints" / step)
        shutil.rmtree(remains / "notes")
        (remains / lost).unlink()
    finish(start(tmp_path, *RING, "--steps=4", "--resume", f"--output={aside}"))
    assert history(aside, 4) == [*energies, pytest.approx(RING_ENERGY, abs=1e-4)]

    shutil.rmtree(folder / "checkpoints/1/arrays")
    assert "Cannot read" in finish(start(tmp_path, *RING, "--resume"), status=1)


def test_an_energy_that_is_not_finite_is_an_error_and_is_not_saved(tmp_path):
    output = finish(start(tmp_path, *RING, "--j2=1e39", "--steps=1", "--resume", "--output=."), status=1)
    assert "nothing to resume in ." in output
    assert re.search("the energy at step 1 is (nan|-?inf)", output)
    assert contents(tmp_path / "checkpoints") == {}


def test_each_earlier_run_gets_a_folder_of_its_own(tmp_path):
    for text in "ab":
        (tmp_path / "checkpoints").mkdir()
        (tmp_path / "checkpoints/1").write_text(text)
        _runs.set_aside(tmp_path)
    _runs.set_aside(tmp_path)
    assert [path.read_text() for path in sorted(tmp_path.glob("earlier/*/checkpoints/1"))] == ["a", "b"]
    assert len(list(tmp_path.glob("earlier/*"))) == 2


def test_a_folder_in_use_is_refused(tmp_path):
    pytest.importorskip("fcntl")
    _runs.claim(tmp_path)
    with pytest.raises(app.UsageError, match="Another run is using"):
        _runs.claim(tmp_path)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["molecule", "--atoms=H 0 0"], "Write --atoms as"),
        (["molecule", "He", "--spin=1"], "cannot have"),
        (["molecule", "He", "--output=file/below"], "--output must be a folder"),
        (["spins", "--ring=4", "--j2=nan"], "--j2 is nan"),
        (["spins", "--square=3", "--ansatz=pairs"], "even number of sites"),
        (["pinn", "--output=file"], "--output must be a folder"),
    ],
)
def test_bad_flags_are_explained(tmp_path, arguments, message):
    (tmp_path / "file").write_text("kept")
    assert message in finish(start(tmp_path, *arguments), status=1)
    assert (tmp_path / "file").read_text() == "kept"
