import importlib

from flaxlap._src import programs
from flaxlap._src.interpret.context import RULES
from flaxlap._src.ir import calls
from tests.out_of_scope import OUT_OF_SCOPE


def test_every_primitive_is_handled_or_declared():
    for module in (
        "jax.scipy.linalg",
        "jax.experimental.sparse",
        "jax.experimental.pallas",
        "jax.experimental.checkify",
    ):
        importlib.import_module(module)
    names = {primitive.name for primitive in programs.jax_primitives()}
    assert len(names) > 200
    handled = {*RULES, *calls.KINDS, "stack"}  # plain calls and stacks never reach a rule
    assert names - handled - set(OUT_OF_SCOPE) == set()
    assert [name for name in OUT_OF_SCOPE if name in handled] == []
