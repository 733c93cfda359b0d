"""Traces rules that are written with `flaxlap.jets`.

In the jaxpr of such a rule a jet is an ordinary array, and the few operations that look at derivatives are
primitives. JAX can batch that jaxpr, so no rule has to know about `vmap`.
"""

import contextvars
import warnings
from collections.abc import Callable, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from flaxlap._src import errors, versions
from flaxlap._src.ir.graph import Source, Value
from flaxlap._src.kernels.runtime.op import add_batch_axis, jvp_through
from flaxlap._src.passes import presets

# (which arguments are jets, all arguments as arrays) -> results as arrays; may raise Declined.
FlatRule = Callable[[Sequence[bool], Sequence[jax.Array]], list[jax.Array]]

# Users' rules: each is a FlatRule once it is given the equation.
primitive_rules: dict[Primitive, Callable[..., list[jax.Array]]] = {}


class Session:
    """One call of a transform. It tells nested ones apart."""

    def __init__(self, unusable: Sequence[str] = ()) -> None:
        self._unusable = unusable
        self._has_warned = False

    def can_use(self, rule: versions.Jaxpr) -> bool:
        """A rule that needs one of the unusable primitives gives way to its function."""
        return not self._unusable or not versions.holds(
            versions.prune(versions.hoist_constants(rule)[0]), *self._unusable
        )

    def warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, errors.EfficiencyWarning, stacklevel=2)


# The session whose rule is running, and an argument of that rule which is a jet.
_running: contextvars.ContextVar[tuple[Session, jax.Array] | None] = contextvars.ContextVar(
    "flaxlap_rule", default=None
)


def any_jet(default: jax.Array) -> jax.Array:
    """An array of the running rule that is sure to be a jet."""
    return (_running.get() or (None, default))[1]


class Staged(Primitive):
    """A primitive that reads the derivatives of its `inputs`, in the session whose rule bound it.

    To all else, an enclosing transform too, it is `meaning`. Its operands broadcast along their leading axes.
    """

    def __init__(self, name: str, meaning: Callable[..., jax.Array], inputs: slice, gives_jet: bool) -> None:
        super().__init__(f"flaxlap_{name}")
        self.inputs, self.gives_jet = inputs, gives_jet
        self.meaning = lambda *args: [meaning(*args)]

        def batch(
            axis: object, args: Sequence[jax.Array], dims: Sequence[int | None], session: object
        ) -> object:
            if all(dim is None for dim in dims):
                return self.bind(*args, session=session), None
            return self.bind(*add_batch_axis(args, dims), session=session), 0

        self.def_impl(lambda *args, session: meaning(*args))
        self.def_abstract_eval(lambda *avals, session: jax.make_jaxpr(meaning)(*avals).out_avals[0])
        versions.register_batching(self, batch)
        ad.primitive_jvps[self] = lambda x, t, session: jvp_through(meaning, x, t)
        mlir.register_lowering(self, mlir.lower_fun(self.impl, multiple_results=False))

    def __call__(self, *args: jax.Array) -> jax.Array:
        return self.bind(*args, session=(_running.get() or (None, None))[0])


def _broadcast(first: jax.Array, *others: jax.Array) -> jax.Array:
    return jnp.broadcast_to(first, jnp.broadcast_shapes(first.shape, *(x.shape for x in others)))


value_p = Staged("value", lambda x: x, slice(0), False)
inner_p = Staged("inner", lambda a, b: jnp.zeros_like(_broadcast(a, b)), slice(2), False)
elementwise_p = Staged("elementwise", lambda x, value, *slopes: _broadcast(value, x, *slopes), slice(1), True)
# The third operand is any jet of the rule: it makes the result a jet even if x is constant.
add_to_laplacian_p = Staged("add_to_laplacian", lambda x, term, _: _broadcast(x, term), slice(3), True)


class RuleJet:
    """An array that depends on the input, as a rule sees it. `flaxlap.jets` combines such jets."""

    def __init__(self, array: jax.Array) -> None:
        self._array = array
        self.shape, self.ndim, self.dtype = array.shape, array.ndim, array.dtype
        # Now, and not on first use: inside a function that gets differentiated it would not be constant.
        self.value = value_p(array)
        self._trace = versions.core.get_opaque_trace_state()

    def __repr__(self) -> str:
        return f"<flaxlap jet {self.dtype}{list(self.shape)}>"

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise errors.ArgumentTypeError(
            f"A jet was used as an array at {errors.source_line()}. Use `flaxlap.jets.apply(fn, jet)` to "
            "carry its derivatives through `fn`, or `jet.value` for its value alone."
        )

    __array__ = __jax_array__ = __getitem__ = __neg__ = __pow__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse


def is_from_outer_trace(x: object) -> bool:
    return isinstance(x, RuleJet) and x._trace != versions.core.get_opaque_trace_state()


def unwrap(x: "RuleJet | jax.Array") -> jax.Array:
    return x._array if isinstance(x, RuleJet) else x


class Declined(Exception):
    """Leaves the trace of a rule that returned NotImplemented."""


def check_results(results: Sequence[object], expected: Sequence[object], name: str, where: str) -> None:
    """A rule must return what its function does."""

    def describe(xs: Sequence[object]) -> str:
        return ", ".join(
            f"{getattr(x, 'dtype', type(x).__name__)}{list(getattr(x, 'shape', ()))}" for x in xs
        )

    if describe(results) != describe(expected):
        raise errors.ArgumentValueError(
            f"The rule for {name} returned ({describe(results)}) {where}, but the function returns "
            f"({describe(expected)}). Return the same shapes and dtypes, or NotImplemented to decline."
        )


def trace_rule(
    rule: FlatRule, name: str, args: Sequence[Value], source: Source, session: Session
) -> versions.Jaxpr | None:
    """The rule as a jaxpr of all of `args`; None if it declines."""
    varying = [x.varies for x in args]

    def staged(*arrays: jax.Array) -> list[jax.Array]:
        token = _running.set((session, arrays[varying.index(True)]))
        try:
            results = rule(varying, arrays)
        finally:
            _running.reset(token)
        check_results(results, [var.aval for var in source.equation.outvars], name, source.where)
        return results

    try:
        with source.equation.ctx.manager:
            jaxpr = presets.trace(staged, *(x.aval for x in args))
    except Declined:
        return None
    except jax.errors.UnexpectedTracerError:
        jaxpr = None
    if jaxpr is None or any(map(versions.has_escaped, jaxpr.consts)):
        session.warn_once(
            f"The rule for {name} {source.where} closes over a value from inside the differentiated "
            "function, so the primitive rules ran in its place. Pass that value as an argument."
        )
        return None
    return jaxpr
