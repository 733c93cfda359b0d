"""Counts the operations, bytes and kernels of a jaxpr, by the step of the plan that made them."""

import collections
import dataclasses
import math
import re

import jax

from flaxlap._src import programs, versions
from flaxlap._src.ir import families
from flaxlap._src.kernels.runtime.op import kernel_p, obstacle

# These primitives are counted as writing nothing.
_VIEWS = ("broadcast_in_dim", "optimization_barrier", "reshape", "squeeze", "stop_gradient")
# This matches `Step.scope`, the name scope under which the interpreter runs a step.
_SCOPE = re.compile(r"flaxlap_step_\d+")


@dataclasses.dataclass
class Cost:
    """The floating-point operations of a step, the bytes that it writes, and the kernels that it uses."""

    operations: int = 0
    bytes: int = 0
    kernels: set[str] = dataclasses.field(default_factory=set)


def _elements(var: versions.Atom) -> int:
    return math.prod(getattr(var.aval, "shape", ()))


def operations(eqn: versions.Equation) -> int:
    """Estimates the floating-point operations of one equation. A multiply-add counts as two."""
    name = eqn.primitive.name
    result_size = sum(_elements(var) for var in eqn.outvars)
    if name == "dot_general":
        summed_axes, _ = eqn.params["dimension_numbers"]
        left_shape = eqn.invars[0].aval.shape
        summands = math.prod(left_shape[axis] for axis in summed_axes[0])
        return 2 * result_size * summands
    if name == "conv_general_dilated":
        kernel = eqn.invars[1]
        out_feature_axis = eqn.params["dimension_numbers"].rhs_spec[0]
        out_features = kernel.aval.shape[out_feature_axis]
        return 2 * result_size * _elements(kernel) // max(1, out_features)
    if name in families.MATRIX:
        matrix_size = eqn.invars[0].aval.shape[-1]
        return 2 * result_size * matrix_size
    if name in families.REDUCTIONS or name in families.CUMULATIVE:
        return _elements(eqn.invars[0])
    if name in families.POINTWISE:
        return result_size
    return 0


def _platform() -> str:
    """Returns the default device's platform, with "cuda" for a GPU of NVIDIA's."""
    device = jax.devices()[0]
    if "cuda" in device.client.platform_version.lower():
        return "cuda"
    return device.platform


def _count_kernel(costs: dict[str, Cost], eqn: versions.Equation, scope: str, repeats: int) -> None:
    """Records which kernel a call uses, and counts the operations of its reference in plain JAX."""
    site = eqn.params["site"]
    avals = [var.aval for var in eqn.invars]
    reason = obstacle(site.kernels, avals, site, _platform())
    kernel = f"XLA for {site.op.name} ({reason})" if reason else site.op.name
    costs[scope].kernels.add(kernel)
    # The kernel of a whole network holds the steps of its layers, each under a scope of its own.
    reference = jax.make_jaxpr(site.reference)(*avals)
    for inner_scope, inner_cost in by_scope(reference).items():
        cost = costs[inner_scope or scope]
        cost.operations += repeats * inner_cost.operations
        cost.kernels.add(kernel)


def _count_jaxpr(costs: dict[str, Cost], jaxpr: versions.Jaxpr, outer_scope: str, repeats: int) -> None:
    """Adds to `costs` the work of running `jaxpr` `repeats` times, without that of unused equations."""
    hoisted, _ = versions.hoist_constants(jaxpr)
    for eqn in programs.prune(hoisted).jaxpr.eqns:
        name = eqn.primitive.name
        scopes = _SCOPE.findall(str(eqn.source_info.name_stack))
        scope = scopes[-1] if scopes else outer_scope
        # This gives the scope an entry, even if its equations cost nothing.
        cost = costs[scope]
        if eqn.primitive is kernel_p:
            _count_kernel(costs, eqn, scope, repeats)
        bodies = versions.sub_jaxprs(eqn)
        for body in bodies:
            iterations = eqn.params["length"] if name == "scan" else 1
            _count_jaxpr(costs, body, scope, repeats * iterations)
        if not bodies and name not in _VIEWS:
            cost.operations += repeats * operations(eqn)
            cost.bytes += repeats * sum(programs.size_in_bytes(var.aval) for var in eqn.outvars)


def by_scope(jaxpr: versions.Jaxpr) -> dict[str, Cost]:
    """Returns the cost of each step, by the name of its scope. The work outside all steps is under "".

    The body of a while loop counts once, and so does each branch of a cond.
    """
    costs: dict[str, Cost] = collections.defaultdict(Cost)
    _count_jaxpr(costs, jaxpr, "", 1)
    return costs
