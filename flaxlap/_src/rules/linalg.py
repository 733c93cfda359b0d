"""Linear solves, which include the inverse."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from flaxlap._src import versions
from flaxlap._src.algebra.jet import JetArray, MaybeArray, Operand, derivatives_of, value_of
from flaxlap._src.interpret import pipeline
from flaxlap._src.interpret.context import Call, Result, rule_for
from flaxlap._src.interpret.push_forward import Arrays, Linearised
from flaxlap._src.passes import axes
from flaxlap._src.rules.generic import nested_jvp


@rule_for("custom_linear_solve")
def linear_solve(call: Call) -> Result:
    """For A x = b: J_x = A^-1 (J_b - J_A x), and L_x = A^-1 (L_b - L_A x - 2 <J_A, J_x>)."""
    if call.context.algebra.metric is None:
        return nested_jvp(call)
    lengths, jaxprs, context = call.params["const_lengths"], call.params["jaxprs"], call.context
    start = lengths.matvec + lengths.vecmat
    matrix, right = call.args[: lengths.matvec], call.args[sum(lengths) :]
    solver_args = call.values[start : start + lengths.solve]
    results = call.primals()
    solution = results[: len(right)]

    def solve(*sides: jax.Array) -> list[jax.Array]:
        # The whole primitive, not its solver alone, so that the result has the implicit derivative.
        return [*call.node.apply(*call.values[: sum(lengths)], *sides)][: len(right)]

    def residuals(xs: Sequence[Operand]) -> list[Operand]:
        def residual(matrix: Arrays, xs: Arrays, right: Arrays) -> list[jax.Array]:
            return [b - ax for b, ax in zip(right, versions.as_function(jaxprs.matvec)(*matrix, *xs))]

        return pipeline.apply(residual, context, matrix, xs, right)

    first = [JetArray.of(value_of(r), derivatives_of(r)[0], None) for r in residuals(solution)]
    solver = jax.make_jaxpr(lambda *b: versions.as_function(jaxprs.solve)(*solver_args, *b)[: len(b)])(
        *solution
    )
    ties = axes.ties_through(solver)
    slopes = Linearised(first, solution, lambda _, sides: solve(*sides), ties).push()
    second = [derivatives_of(r)[1] for r in residuals(slopes)]
    laplacians: Sequence[MaybeArray] = second
    if any(lap is not None for lap in second):
        laplacians = solve(*(jnp.zeros_like(x) if lap is None else lap for x, lap in zip(solution, second)))
    return [
        *(JetArray.of(x.value, x.jacobian, lap) for x, lap in zip(slopes, laplacians)),
        *results[len(right) :],
    ]
