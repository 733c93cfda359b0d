import jax
import pytest

from tests import hard_cases
from tests.oracle import assert_matches_oracle, indefinite


@pytest.mark.parametrize("weighted", [False, True], ids=["identity", "full"])
@pytest.mark.parametrize("name", hard_cases.CASES)
def test_hard_case(name, weighted):
    if name in hard_cases.NEEDS_JAX_0_12 and jax.__version_info__ < (0, 12):
        pytest.skip("JAX's own derivative is wrong before 0.12")
    if name == "saturated_activations" and jax.__version_info__ < (0, 9):
        pytest.skip("JAX 0.8.3's own second derivative of gelu at -800 is 5e-5, where it should be 0")
    fn, x = hard_cases.CASES[name]()
    assert_matches_oracle(
        fn,
        x,
        weights=indefinite(x) if weighted else None,
        reverse=name in hard_cases.REVERSE_ORACLE,
        rtol=hard_cases.RTOL.get(name, 1e-9),
    )
