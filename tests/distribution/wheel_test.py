"""The wheel that Bazel builds."""

import ctypes
import re
import sys
import tomllib
import zipfile

import pytest
from packaging import metadata
from packaging.requirements import Requirement

import flaxlap
from tests.distribution.installing import ROOT, from_bazel, install_and_run, run

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
INFO = f"flaxlap-{flaxlap.__version__}.dist-info"


@pytest.fixture
def wheel():
    [path] = from_bazel("FLAXLAP_WHEEL_FOLDER").iterdir()
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_the_main_job_runs_on_the_native_kernels_in_a_clean_environment(wheel, tmp_path):
    found = install_and_run(wheel.filename, tmp_path)
    assert found["native"]
    assert found["warnings"] == []
    assert found["version"] == flaxlap.__version__


def test_auditwheel_accepts_the_platform_tag(wheel):
    report = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel.filename).split())
    granted = re.search(r'consistent with the following platform tag: "manylinux_2_(\d+)_x86_64"', report)
    claimed = re.search(r"-py3-none-manylinux_2_(\d+)_x86_64\.whl$", wheel.filename)
    assert granted, report
    assert int(granted[1]) <= int(claimed[1])


def test_holds_the_package_and_nothing_else(wheel):
    names = wheel.namelist()
    assert {name.split("/")[0] for name in names} == {"flaxlap", INFO}
    assert "flaxlap/py.typed" in names
    assert any(re.fullmatch(r"flaxlap/kfac/_kfac_jax/LICENSE.*", name) for name in names)
    assert not [name for name in names if name.endswith((".pyc", ".cc", ".cu", ".h", "BUILD"))]


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_kernel_library_loads_without_a_gpu_and_names_no_build_path(wheel, platform, tmp_path):
    name = f"flaxlap/_src/kernels/libflaxlap_{platform}.so"
    assert ctypes.CDLL(wheel.extract(name, tmp_path)).flaxlap_elementwise
    assert not re.findall(rb"/execroot/|/external/gcc/", wheel.read(name))


def test_metadata_is_that_of_pyproject(wheel):
    found = metadata.Metadata.from_email(wheel.read(f"{INFO}/METADATA"))
    assert found.requires_python == PROJECT["requires-python"]
    assert found.description == (ROOT / "README.md").read_text()
    for extra, added in {"": [], **PROJECT["optional-dependencies"]}.items():
        active = [r for r in found.requires_dist if not r.marker or r.marker.evaluate({"extra": extra})]
        declared = map(Requirement, [*PROJECT["dependencies"], *added])
        assert {(r.name, r.specifier) for r in active} == {(r.name, r.specifier) for r in declared}
    assert found.license_files == ["LICENSE", "LICENSE.cuda-runtime", "LICENSE.gcc-runtime"]
    assert all(name in found.license_expression for name in ("Apache-2.0", "GCC-exception", "NVIDIA"))
    assert all(wheel.read(f"{INFO}/licenses/{name}") for name in found.license_files)
