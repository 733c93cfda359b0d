"""The checks that the build itself makes."""

import json
import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import flaxlap
from flaxlap import _requirements
from tests.distribution.installing import ROOT

LOCKS = sorted((ROOT / "third_party").glob("*/*.lock"))
TESTED = [lock.stem for lock in LOCKS if re.fullmatch(r"jax_\d+_\d+", lock.stem)]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def tool(name, *arguments, cwd=None):
    command = [sys.executable, ROOT / "tools" / name, *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("cases", "status", "line"),
    [
        (["", "", "<skipped/>"], 0, "2 passed, 0 failed, 1 skipped"),
        (["", "<failure/>", "<error/>"], 1, "1 passed, 2 failed"),
        ([""], 139, "1 passed, 1 failed"),
        (None, 1, "0 passed, 1 failed"),
        ([], 0, "0 passed, 0 failed"),
    ],
)
@pytest.mark.parametrize("option", ["--junit", "--bazel-events"])
def test_ci_counts_cases_and_fails_unless_all_is_well(cases, status, line, option, tmp_path):
    report, events = tmp_path / "test.xml", tmp_path / "events.json"
    if cases is not None:
        report.write_text(f"<testsuite>{''.join(f'<testcase>{c}</testcase>' for c in cases)}</testsuite>")
    outputs = [{"name": "test.xml", "uri": report.as_uri()}]
    event = {"testResult": {"status": "FAILED" if status else "PASSED", "testActionOutput": outputs}}
    events.write_text(json.dumps(event))
    result = tool("count_tests.py", f"--status={status}", option, report if option == "--junit" else events)
    assert result.stdout == line + "\n"
    assert (result.returncode == 0) == (status == 0 and bool(cases))


@pytest.mark.parametrize(("status", "line"), [(0, "2 passed, 0 failed"), (1, "1 passed, 1 failed")])
def test_ci_counts_the_unlocked_install(status, line, tmp_path):
    (report := tmp_path / "test.xml").write_text("<testsuite><testcase/></testsuite>")
    result = tool("count_tests.py", "--status=0", f"--install-status={status}", "--junit", report)
    assert (result.stdout, result.returncode) == (line + "\n", status)


@pytest.mark.parametrize("lock", LOCKS, ids=lambda lock: lock.stem)
def test_a_lock_pins_every_package_by_hash_and_holds_no_address(lock):
    conda = r"(linux-64|noarch)/[^/\s]+#[0-9a-f]{64}"
    pypi = r"[\w.-]+==[\w.]+( +--hash=sha256:[0-9a-f]{64})+"
    entries = lock.read_text().replace("\\\n", "").splitlines()
    assert entries
    assert [entry for entry in entries if not re.fullmatch(f"{conda}|{pypi}", entry)] == []


def pinned(lock):
    text = (ROOT / f"third_party/pypi/{lock}.lock").read_text()
    return {name: Version(v) for name, v in re.findall(r"^(\S+)==(\S+)", text, re.MULTILINE)}


def test_the_locks_satisfy_pyproject():
    def unmet(requirements, versions):
        parsed = map(Requirement, requirements)
        return [r for r in parsed if r.name not in versions or versions[r.name] not in r.specifier]

    extras = [r for extra in PROJECT["optional-dependencies"].values() for r in extra]
    assert unmet(extras, pinned("jax_0_12") | pinned("gpu_compiler")) == []
    for lock in [*TESTED, "runtime"]:
        assert unmet(PROJECT["dependencies"], pinned(lock)) == []


@pytest.mark.parametrize("name", ["flax", "jax", "jaxlib"])
def test_the_bounds_are_the_oldest_and_the_newest_tested_version(name):
    tested = [pinned(lock)[name] for lock in TESTED]
    assert Requirement(f"{name}>={min(tested)},<={max(tested)}") in map(Requirement, PROJECT["dependencies"])


# For each JAX: the releases of Flax 0.12 that ask for no newer JAX, and those of them that were seen to work.
PAIRS = {
    "0.8.3": ([6], [6]),
    "0.9.1": ([6], [6]),
    "0.10.2": ([6, 7, 8], [6, 7, 8]),
    "0.11.0": ([6, 7, 8], [7, 8]),
    "0.11.1": (range(6, 13), [9, 10, 11, 12]),
    "0.11.2": (range(6, 13), [10, 11, 12]),
    "0.12.1": (range(6, 13), [10, 11, 12]),
}


def is_admitted(versions):
    """Whether pip may install these versions on Python 3.12."""
    for requirement in map(Requirement, PROJECT["dependencies"]):
        applies = not requirement.marker or requirement.marker.evaluate({"python_version": "3.12"})
        if (
            applies
            and requirement.name in versions
            and versions[requirement.name] not in requirement.specifier
        ):
            return False
    return True


@pytest.mark.parametrize("jax_version", PAIRS)
def test_a_flax_that_cannot_run_on_its_jax_is_refused(jax_version):
    candidates, working = PAIRS[jax_version]
    admitted = [patch for patch in candidates if is_admitted({"jax": jax_version, "flax": f"0.12.{patch}"})]
    assert set(admitted) - set(working) <= {6}  # The oldest JAX needs that one.
    assert set(admitted) & set(working) or jax_version == "0.11.0"
    for patch in candidates:
        if patch in working:
            _requirements.check_pair(jax_version, f"0.12.{patch}")
        else:
            with pytest.raises(flaxlap.Error, match=f"flax>=0.12.{min(working)}"):
                _requirements.check_pair(jax_version, f"0.12.{patch}")


def test_the_kernels_are_built_on_the_headers_of_the_oldest_jaxlib():
    assert pinned("../xla/xla")["jaxlib"] == min(pinned(lock)["jaxlib"] for lock in TESTED)
