"""Runs rules that are written with `flaxlap.jets`.

Such a rule is traced to a jaxpr, in which a jet is an ordinary array and the few operations that look
at derivatives are primitives. JAX can batch that jaxpr, so no rule has to know about `vmap`.
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, get_opaque_trace_state
from jax.interpreters import ad, mlir

from flaxlap._src import errors, versions
from flaxlap._src.algebra.jet import is_jet
from flaxlap._src.interpret import interpreter, registry
from flaxlap._src.interpret.registry import Call, Rule
from flaxlap._src.kernels.runtime.op import add_batch_axis, jvp_through

_owner: contextvars.ContextVar[object] = contextvars.ContextVar("flaxlap_owner", default=None)
_witness: contextvars.ContextVar[Any] = contextvars.ContextVar("flaxlap_witness", default=None)


def any_jet(default: jax.Array) -> jax.Array:
    """An array of the running rule that is sure to be a jet."""
    return default if _witness.get() is None else _witness.get()


class Staged:
    """A primitive that is `meaning` on arrays, and has a closed form on jets.

    Its operands broadcast along their leading axes. If it `reads_derivatives`, its closed form applies
    only in the transform whose rule bound it: to an enclosing transform it is just `meaning`.
    """

    def __init__(self, name: str, meaning: Callable[..., jax.Array], reads_derivatives: bool = False) -> None:
        self._reads_derivatives = reads_derivatives
        self.primitive = primitive = Primitive(f"flaxlap_{name}")

        def evaluate(*args: Any, owner: object, **params: Any) -> jax.Array:
            return meaning(*args, **params)

        def batch(
            axis: Any, args: Sequence[Any], dims: Sequence[int | None], **params: Any
        ) -> tuple[Any, Any]:
            if all(dim is None for dim in dims):
                return primitive.bind(*args, **params), None
            return primitive.bind(*add_batch_axis(args, dims), **params), 0

        self._evaluate = evaluate
        primitive.def_impl(evaluate)
        primitive.def_abstract_eval(
            lambda *avals, **params: jax.make_jaxpr(functools.partial(evaluate, **params))(*avals).out_avals[
                0
            ]
        )
        versions.register_batching(primitive, batch)
        ad.primitive_jvps[primitive] = lambda x, t, **params: jvp_through(
            functools.partial(evaluate, **params), x, t
        )
        mlir.register_lowering(primitive, mlir.lower_fun(evaluate, multiple_results=False))

    def __call__(self, *args: Any, **params: Any) -> jax.Array:
        return self.primitive.bind(*args, owner=_owner.get() if self._reads_derivatives else None, **params)

    def closed_form(self, rule: Rule) -> Rule:
        """Registers the rule. Where it declines, `meaning` goes through the primitive rules."""

        @functools.wraps(rule)
        def apply(call: Call) -> Any:
            out = rule(call) if call.params["owner"] in (None, call.context.owner) else NotImplemented
            if out is NotImplemented:
                return interpreter.apply(
                    functools.partial(self._evaluate, **call.params), call.context, *call.args
                )
            return out

        registry.set_rule(self.primitive, apply)
        return rule


value_p = Staged("value", lambda x: x, reads_derivatives=True)


@value_p.closed_form
def drop_derivatives(call: Call) -> Any:
    return call.args[0].value


class RuleJet:
    """An array that depends on the input, as a rule sees it. `flaxlap.jets` combines such jets."""

    def __init__(self, array: jax.Array) -> None:
        self._array = array
        # Now, and not on first use: inside a function that gets differentiated it would not be constant.
        self.value = value_p(array)
        self._trace = get_opaque_trace_state()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def dtype(self) -> Any:
        return self._array.dtype

    def __repr__(self) -> str:
        return f"<flaxlap jet {self.dtype}{list(self.shape)}>"

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise errors.ArgumentTypeError(
            f"A jet was used as an array at {errors.source_line()}. Use `flaxlap.jets.apply(fn, jet)` to "
            "carry its derivatives through `fn`, or `jet.value` for its value alone."
        )

    __array__ = __jax_array__ = __getitem__ = __neg__ = __pow__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse


def is_from_outer_trace(x: Any) -> bool:
    return isinstance(x, RuleJet) and x._trace != get_opaque_trace_state()


def unwrap(x: Any) -> Any:
    return x._array if isinstance(x, RuleJet) else x


class Declined(Exception):
    """Leaves the trace of a rule that returned NotImplemented."""


# (which arguments are jets, all arguments as arrays) -> results as arrays; may raise Declined.
FlatRule = Callable[[Sequence[bool], Sequence[Any]], list[Any]]


def check_results(results: Sequence[Any], expected: Sequence[Any], name: str, where: str) -> None:
    """A rule must return what its function does."""

    def describe(xs: Sequence[Any]) -> str:
        return ", ".join(
            f"{getattr(x, 'dtype', type(x).__name__)}{list(getattr(x, 'shape', ()))}" for x in xs
        )

    if describe(results) != describe(expected):
        raise errors.ArgumentValueError(
            f"The rule for {name} returned ({describe(results)}) {where}, but the function returns "
            f"({describe(expected)}). Return the same shapes and dtypes, or NotImplemented to decline."
        )


def run_rule(rule: FlatRule, call: Call, name: str) -> Any:
    """The call's results by `rule`, as a list; NotImplemented if it declines."""
    varying = [is_jet(arg) for arg in call.args]

    def staged(*args: Any) -> list[Any]:
        witness = _witness.set(args[varying.index(True)])
        try:
            results = rule(varying, args)
        finally:
            _witness.reset(witness)
        check_results(results, [var.aval for var in call.equation.outvars], name, call.where)
        return results

    token = _owner.set(call.context.owner)
    try:
        jaxpr, _ = interpreter.trace(staged, call.args)
    except Declined:
        return NotImplemented
    except jax.errors.UnexpectedTracerError:
        jaxpr = None
    finally:
        _owner.reset(token)
    if jaxpr is None or any(map(versions.has_escaped, jaxpr.consts)):
        call.context.warn_once(
            f"The rule for {name} {call.where} closes over a value from inside the differentiated function, "
            "so the primitive rules ran in its place. Pass that value as an argument."
        )
        return NotImplemented
    return interpreter.run(jaxpr, call.jets, call.context, call.wanted)
