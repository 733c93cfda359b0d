"""The checks that the build itself makes."""

import json
import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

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
    assert unmet(extras, pinned("jax_0_12")) == []
    for lock in [*TESTED, "runtime"]:
        assert unmet(PROJECT["dependencies"], pinned(lock)) == []


@pytest.mark.parametrize("name", ["flax", "jax", "jaxlib"])
def test_the_bounds_are_the_oldest_and_the_newest_tested_version(name):
    tested = [pinned(lock)[name] for lock in TESTED]
    assert Requirement(f"{name}>={min(tested)},<={max(tested)}") in map(Requirement, PROJECT["dependencies"])


def test_the_kernels_are_built_on_the_headers_of_the_oldest_jaxlib():
    assert pinned("../xla/xla")["jaxlib"] == min(pinned(lock)["jaxlib"] for lock in TESTED)
