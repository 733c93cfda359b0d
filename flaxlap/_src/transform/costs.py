"""Counts the operations, bytes and kernels of a jaxpr, by the step of the plan that made them."""

import collections
import dataclasses
import math
import re

import jax

from flaxlap._src import versions
from flaxlap._src.chunking.sample_program import size_in_bytes
from flaxlap._src.ir import families
from flaxlap._src.kernels.runtime.op import kernel_p

_VIEWS = ("broadcast_in_dim", "optimization_barrier", "reshape", "squeeze", "stop_gradient")
_SCOPE = re.compile(r"flaxlap_step_\d+")


@dataclasses.dataclass
class Cost:
    operations: int = 0
    bytes: int = 0
    kernels: set[str] = dataclasses.field(default_factory=set)


def _elements(var: versions.Atom) -> int:
    return math.prod(getattr(var.aval, "shape", ()))


def _operations(eqn: versions.Equation) -> int:
    name, out = eqn.primitive.name, sum(map(_elements, eqn.outvars))
    if name == "dot_general":
        return (
            2
            * out
            * math.prod(eqn.invars[0].aval.shape[axis] for axis in eqn.params["dimension_numbers"][0][0])
        )
    if name == "conv_general_dilated":
        features = eqn.invars[1].aval.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        return 2 * out * _elements(eqn.invars[1]) // max(1, features)
    if name in families.MATRIX:
        return 2 * out * eqn.invars[0].aval.shape[-1]
    if name in families.REDUCTIONS | families.CUMULATIVE:
        return _elements(eqn.invars[0])
    return out if name in families.POINTWISE else 0


def _platform() -> str:
    device = jax.devices()[0]
    return "cuda" if "cuda" in device.client.platform_version.lower() else device.platform


def _add(costs: dict[str, Cost], jaxpr: versions.Jaxpr, scope: str, repeats: int) -> None:
    for eqn in versions.prune(versions.hoist_constants(jaxpr)[0]).jaxpr.eqns:
        own = [scope, *_SCOPE.findall(str(eqn.source_info.name_stack))][-1]
        cost, inner, avals = costs[own], versions.sub_jaxprs(eqn), [var.aval for var in eqn.invars]
        if eqn.primitive is kernel_p:
            site = eqn.params["site"]
            obstacle = site.obstacle(_platform(), avals)
            kernel = f"XLA for {site.op.name} ({obstacle})" if obstacle else site.op.name
            cost.kernels.add(kernel)
            # A network's kernel holds the steps of its layers.
            for step, part in by_scope(jax.make_jaxpr(site.reference)(*avals)).items():
                costs[step or own].operations += repeats * part.operations
                costs[step or own].kernels.add(kernel)
        for sub in inner:
            _add(costs, sub, own, repeats * (eqn.params["length"] if eqn.primitive.name == "scan" else 1))
        if not inner and eqn.primitive.name not in _VIEWS:
            cost.operations += repeats * _operations(eqn)
            cost.bytes += repeats * sum(map(size_in_bytes, eqn.outvars))


def by_scope(jaxpr: versions.Jaxpr) -> dict[str, Cost]:
    """The work outside all scopes is under "". A while loop counts once, and each branch of a cond."""
    costs: dict[str, Cost] = collections.defaultdict(Cost)
    _add(costs, jaxpr, "", 1)
    return costs
