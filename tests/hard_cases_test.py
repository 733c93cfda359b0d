import jax
import pytest

import flaxlap
from tests import hard_cases, stored_oracle
from tests.oracle import assert_close


@pytest.mark.parametrize("weighted", [False, True], ids=["identity", "full"])
@pytest.mark.parametrize("name", hard_cases.CASES)
def test_hard_case(name, weighted):
    if name in hard_cases.NEEDS_JAX_0_12 and jax.__version_info__ < (0, 12):
        pytest.skip("JAX's own derivative is wrong before 0.12")
    if name == "saturated_activations" and jax.__version_info__ < (0, 9):
        pytest.skip("JAX 0.8.3's own second derivative of gelu at -800 is 5e-5, where it should be 0")
    fn, x = hard_cases.CASES[name]()
    weights = stored_oracle.weights_for(x, weighted)
    expected = stored_oracle.stored(name, fn, x, weights)
    if expected is None:
        expected = stored_oracle.computed(name, fn, x, weights)
    actual = jax.jit(flaxlap.forward_laplacian(fn, weights=weights))(x)
    assert_close(actual, expected, hard_cases.RTOL.get(name, 1e-9))


def test_a_stored_result_serves_only_the_same_code_and_input(monkeypatch):
    name = "complex_holomorphic"
    fn, x = hard_cases.CASES[name]()
    found = stored_oracle.stored(name, fn, x, None)
    assert found is not None, "The stored results are out of date. Run: python -m tests.stored_oracle"
    assert_close(found, stored_oracle.computed(name, fn, x, None))
    assert stored_oracle.stored(name, fn, x + 1, None) is None
    monkeypatch.setitem(hard_cases.CASES, name, hard_cases.CASES["conv_and_pool"])
    assert stored_oracle.stored(name, fn, x, None) is None
