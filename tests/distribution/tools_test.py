"""The checks that the build itself makes."""

import json
import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.distribution.installing import ROOT

LOCKS = sorted((ROOT / "third_party").glob("*/*.lock"))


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


@pytest.mark.parametrize("lock", LOCKS, ids=lambda lock: lock.stem)
def test_a_lock_pins_every_package_by_hash_and_holds_no_address(lock):
    conda = r"(linux-64|noarch)/[^/\s]+#[0-9a-f]{64}"
    pypi = r"[\w.-]+==[\w.]+( +--hash=sha256:[0-9a-f]{64})+"
    entries = lock.read_text().replace("\\\n", "").splitlines()
    assert entries
    assert [entry for entry in entries if not re.fullmatch(f"{conda}|{pypi}", entry)] == []


def test_the_locks_satisfy_pyproject():
    def pinned(*locks):
        text = "".join((ROOT / "third_party" / lock).read_text() for lock in locks)
        return dict(re.findall(r"^(\S+)==(\S+)", text, re.MULTILINE))

    def unmet(requirements, versions):
        parsed = map(Requirement, requirements)
        return [r for r in parsed if r.name not in versions or versions[r.name] not in r.specifier]

    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = [r for extra in pyproject["project"]["optional-dependencies"].values() for r in extra]
    assert unmet(extras, pinned("pypi/jax_0_12.lock")) == []
    for name in ["jax_0_10", "jax_0_11", "jax_0_12", "runtime"]:
        assert unmet(pyproject["project"]["dependencies"], pinned(f"pypi/{name}.lock")) == []
    # pip and Bazel must build from the same headers and the same kfac-jax.
    for name, version in pinned("xla/xla.lock", "kfac_jax/kfac_jax.lock").items():
        assert f"{name}=={version}" in pyproject["build-system"]["requires"]
