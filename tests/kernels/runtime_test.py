"""Loading the library, and calls on a mesh."""

import functools
import os
import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import flaxlap
from flaxlap._src.kernels.runtime import library
from tests.kernels import cases


def test_library_that_cannot_be_loaded(monkeypatch, tmp_path):
    (tmp_path / "broken.so").write_text("not a library")
    monkeypatch.setattr(library, "_path", lambda platform: tmp_path / "broken.so")
    monkeypatch.setattr(library, "_open", functools.cache(library._open.__wrapped__))
    op, arrays = cases.operands("elementwise_plain", np.float64)
    run = lambda kernels: cases.mapped(functools.partial(op, kernels), arrays)(arrays)
    with pytest.warns(flaxlap.EfficiencyWarning, match="cannot be loaded .*broken.so"):
        cases.assert_agree(run("auto"), cases.reference(op, arrays), np.float64)
    with warnings.catch_warnings(action="error"):
        run("auto")
    with pytest.raises(flaxlap.Error, match="cannot be loaded"):
        run("native")


@pytest.mark.needs_kernels
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_program_on_a_mesh_is_the_same_each_time(kind):
    """Its text is the key of the persistent compilation cache."""
    op, arrays = cases.operands("elementwise_plain", np.float64, (4,))
    mesh = jax.make_mesh((4,), ("x",), (kind,))
    sharded = jax.device_put(arrays, NamedSharding(mesh, PartitionSpec("x")))
    first, second = (
        cases.mapped(functools.partial(op, "native"), arrays, 1).lower(sharded) for _ in range(2)
    )
    assert "CustomSPMDPartitioning" in first.as_text() and first.as_text() == second.as_text()
    del first
    cases.assert_agree(second.compile()(sharded), cases.reference(op, arrays, 1), np.float64)


@pytest.mark.needs_kernels
def test_import_registers_the_kernels():
    """A program from the persistent cache runs kernels that its process has never lowered."""
    code = """if True:
        import flaxlap, jax, numpy as np
        x = np.ones((2, 1, 3), np.float32)
        inner = jax.ffi.ffi_call("flaxlap_inner", jax.ShapeDtypeStruct((1, 3), x.dtype))
        assert (inner(x, x, operands="left right") == 2).all()
    """
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
