"""The rule of linear solves, which include the inverse."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from flaxlap._src import versions
from flaxlap._src.algebra.jet import JetArray, MaybeArray, Operand, derivatives_of, value_of
from flaxlap._src.interpret import pipeline
from flaxlap._src.interpret.context import Call, Result, rule_for
from flaxlap._src.interpret.push_forward import Arrays, Linearised
from flaxlap._src.passes import axes
from flaxlap._src.passes.axes import Tie
from flaxlap._src.rules.generic import nested_jvp


def _constant_count(call: Call) -> int:
    """Counts the arguments that the solve's functions close over. The right-hand sides follow them."""
    return sum(call.params["const_lengths"])


def _solve(call: Call, sides: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns A^-1 applied to other right-hand sides."""
    # This runs the whole primitive, not its solver alone, so that the result has the implicit derivative.
    constants = call.values[: _constant_count(call)]
    results = call.node.apply(*constants, *sides)
    return list(results[: len(sides)])


def _residuals(call: Call, solution: Sequence[Operand]) -> list[Operand]:
    """Returns the jets of b - A x, where x is `solution`."""
    matvec = call.params["jaxprs"].matvec
    matrix_args = call.args[: call.params["const_lengths"].matvec]
    right_sides = call.args[_constant_count(call) :]

    def residual(matrix: Arrays, xs: Arrays, sides: Arrays) -> list[jax.Array]:
        products = versions.as_function(matvec)(*matrix, *xs)
        return [side - product for side, product in zip(sides, products)]

    return pipeline.apply(residual, call.context, matrix_args, solution, right_sides)


def _solver_ties(call: Call, solution: Sequence[jax.Array]) -> list[Tie]:
    """Returns the axes along which the solver treats the right-hand sides independently."""
    lengths = call.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    solver_args = call.values[start : start + lengths.solve]

    def solver(*sides: jax.Array) -> Sequence[jax.Array]:
        results = versions.as_function(call.params["jaxprs"].solve)(*solver_args, *sides)
        return results[: len(sides)]

    return axes.ties_through(jax.make_jaxpr(solver)(*solution))


@rule_for("custom_linear_solve")
def linear_solve(call: Call) -> Result:
    """Returns the jet of the solution x of A x = b.

    Differentiating the equation gives J_x = A^-1 (J_b - J_A x) and L_x = A^-1 (L_b - L_A x - 2 <J_A, J_x>).
    Both brackets are derivatives of the residual b - A x. The first is its Jacobian if x is held constant.
    The second is its Laplacian if x has its Jacobian, but no Laplacian yet.
    """
    if call.context.algebra.metric is None:
        return nested_jvp(call)
    side_count = len(call.args) - _constant_count(call)
    results = call.primals()
    solution = results[:side_count]
    auxiliary_results = results[side_count:]

    first_order_sides = []
    for residual in _residuals(call, solution):
        jacobian, _ = derivatives_of(residual)
        first_order_sides.append(JetArray.of(value_of(residual), jacobian, None))
    ties = _solver_ties(call, solution)
    solve_map = Linearised(first_order_sides, solution, lambda _, sides: _solve(call, sides), ties)
    first_order_solution = solve_map.push()

    second_order_sides = [derivatives_of(residual)[1] for residual in _residuals(call, first_order_solution)]
    laplacians: Sequence[MaybeArray] = [None] * side_count
    if any(side is not None for side in second_order_sides):
        filled_sides = []
        for x, side in zip(solution, second_order_sides):
            filled_sides.append(jnp.zeros_like(x) if side is None else side)
        laplacians = _solve(call, filled_sides)

    jets = [
        JetArray.of(x.value, x.jacobian, laplacian) for x, laplacian in zip(first_order_solution, laplacians)
    ]
    return [*jets, *auxiliary_results]
