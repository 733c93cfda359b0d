"""Traces rules that are written with `flaxlap.jets`.

In the jaxpr of such a rule a jet is an ordinary array, and the few operations that look at derivatives are
primitives. JAX can batch that jaxpr, so no rule has to know about `vmap`.
"""

import contextvars
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from flaxlap._src import errors, programs, versions
from flaxlap._src.ir.graph import Source, Value
from flaxlap._src.kernels.runtime.op import add_batch_axis, jvp_through
from flaxlap._src.passes import presets

# A flat rule is told which arguments are jets, and is given all arguments as arrays. It returns its results
# as arrays, or raises `RuleDeclined`.
FlatRule = Callable[[Sequence[bool], Sequence[jax.Array]], list[jax.Array]]

# These are the users' rules for primitives. Each is a `FlatRule` once it is given the equation.
primitive_rules: dict[Primitive, Callable[..., list[jax.Array]]] = {}


class RuleDeclined(Exception):
    """Leaves the trace of a rule that returned NotImplemented."""


class Session:
    """Stands for one call of a transform, and so tells nested transforms apart.

    `unusable` names the primitives of this file that the transform cannot run.
    """

    def __init__(self, unusable: Sequence[str] = ()) -> None:
        self._unusable = unusable
        self._has_warned = False

    def can_use(self, rule: versions.Jaxpr) -> bool:
        """Tells whether the rule needs no unusable primitive. If it does, it gives way to its function."""
        if not self._unusable:
            return True
        without_constants, _ = versions.hoist_constants(rule)
        needed = programs.prune(without_constants)
        return not programs.holds(needed, *self._unusable)

    def warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, errors.EfficiencyWarning, stacklevel=2)


class _RunningRule(NamedTuple):
    """The rule that is being traced."""

    session: Session
    jet: jax.Array  # An argument of the rule that is a jet.


_running: contextvars.ContextVar[_RunningRule | None] = contextvars.ContextVar("flaxlap_rule", default=None)


def any_jet(default: jax.Array) -> jax.Array:
    """Returns an array of the running rule that is sure to be a jet, or `default` outside a rule."""
    running = _running.get()
    return default if running is None else running.jet


class Staged(Primitive):
    """A primitive that reads the derivatives of its `inputs`, in the session whose rule bound it.

    To all else, an enclosing transform too, it is the function `meaning`. Its operands broadcast along their
    leading axes. `gives_jet` says whether its result has derivatives.
    """

    def __init__(self, name: str, meaning: Callable[..., jax.Array], inputs: slice, gives_jet: bool) -> None:
        super().__init__(f"flaxlap_{name}")
        self.inputs = inputs
        self.gives_jet = gives_jet
        self._function = meaning
        # A node's function returns a list. This one is made once, so that JAX can cache its traces.
        self.meaning = lambda *args: [meaning(*args)]

        self.def_impl(self._evaluate)
        self.def_abstract_eval(self._abstract_evaluate)
        versions.register_batching(self, self._batch)
        ad.primitive_jvps[self] = self._jvp
        mlir.register_lowering(self, mlir.lower_fun(self.impl, multiple_results=False))

    def __call__(self, *args: jax.Array) -> jax.Array:
        running = _running.get()
        session = None if running is None else running.session
        return self.bind(*args, session=session)

    def _evaluate(self, *args: jax.Array, session: Session | None) -> jax.Array:
        return self._function(*args)

    def _abstract_evaluate(self, *avals: versions.Type, session: Session | None) -> versions.Type:
        return jax.make_jaxpr(self._function)(*avals).out_avals[0]

    def _batch(
        self, axis: object, args: Sequence[jax.Array], dims: Sequence[int | None], session: Session | None
    ) -> tuple[jax.Array, int | None]:
        if all(dim is None for dim in dims):
            return self.bind(*args, session=session), None
        return self.bind(*add_batch_axis(args, dims), session=session), 0

    def _jvp(self, primals: Sequence[jax.Array], tangents: Sequence[Any], session: Session | None) -> Any:
        return jvp_through(self._function, primals, tangents)


def _broadcast_against(first: jax.Array, *others: jax.Array) -> jax.Array:
    shape = jnp.broadcast_shapes(first.shape, *(x.shape for x in others))
    return jnp.broadcast_to(first, shape)


def _plain_value(x: jax.Array) -> jax.Array:
    return x


def _plain_inner(a: jax.Array, b: jax.Array) -> jax.Array:
    """Plain arrays have no Jacobians, so their inner product is zero."""
    return jnp.zeros_like(_broadcast_against(a, b))


def _plain_elementwise(x: jax.Array, value: jax.Array, *slopes: jax.Array) -> jax.Array:
    return _broadcast_against(value, x, *slopes)


def _plain_add_to_laplacian(x: jax.Array, summand: jax.Array, some_jet: jax.Array) -> jax.Array:
    """`some_jet` is any jet of the rule. It makes the result a jet even if `x` is constant."""
    return _broadcast_against(x, summand)


value_p = Staged("value", _plain_value, inputs=slice(0), gives_jet=False)
inner_p = Staged("inner", _plain_inner, inputs=slice(2), gives_jet=False)
elementwise_p = Staged("elementwise", _plain_elementwise, inputs=slice(1), gives_jet=True)
add_to_laplacian_p = Staged("add_to_laplacian", _plain_add_to_laplacian, inputs=slice(3), gives_jet=True)


class RuleJet:
    """An array that depends on the input, as a rule sees it. `flaxlap.jets` combines such jets."""

    def __init__(self, array: jax.Array) -> None:
        self._array = array
        self.shape = array.shape
        self.ndim = array.ndim
        self.dtype = array.dtype
        # The value is taken now. Its first use may be inside a function that gets differentiated, and it
        # would not be constant if it were taken there.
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
    """Tells whether `x` is a jet that was made outside the JAX transformation that is running now."""
    return isinstance(x, RuleJet) and x._trace != versions.core.get_opaque_trace_state()


def unwrap(x: "RuleJet | jax.Array") -> jax.Array:
    """Returns the array that stands for a jet in the rule's jaxpr. A plain array stands for itself."""
    return x._array if isinstance(x, RuleJet) else x


def _describe_types(xs: Sequence[object]) -> str:
    descriptions = []
    for x in xs:
        dtype = getattr(x, "dtype", type(x).__name__)
        shape = list(getattr(x, "shape", ()))
        descriptions.append(f"{dtype}{shape}")
    return ", ".join(descriptions)


def check_results(results: Sequence[object], expected: Sequence[object], name: str, where: str) -> None:
    """Raises an error unless a rule returned the shapes and dtypes that its function does."""
    returned_types = _describe_types(results)
    expected_types = _describe_types(expected)
    if returned_types != expected_types:
        raise errors.ArgumentValueError(
            f"The rule for {name} returned ({returned_types}) {where}, but the function returns "
            f"({expected_types}). Return the same shapes and dtypes, or NotImplemented to decline."
        )


def trace_rule(
    rule: FlatRule, name: str, args: Sequence[Value], source: Source, session: Session
) -> versions.Jaxpr | None:
    """Traces the rule to a jaxpr of all of `args`.

    Returns None if the rule declines. It also does so, with a warning, if the rule closes over a value from
    inside the differentiated function.
    """
    varying = [x.varies for x in args]

    def run_rule(*arrays: jax.Array) -> list[jax.Array]:
        first_jet = arrays[varying.index(True)]
        token = _running.set(_RunningRule(session, first_jet))
        try:
            results = rule(varying, arrays)
        finally:
            _running.reset(token)
        expected = [var.aval for var in source.equation.outvars]
        check_results(results, expected, name, source.where)
        return results

    try:
        with source.equation.ctx.manager:
            jaxpr = presets.trace(run_rule, *(x.aval for x in args))
    except RuleDeclined:
        return None
    except jax.errors.UnexpectedTracerError:
        jaxpr = None
    if jaxpr is None or any(versions.has_escaped(constant) for constant in jaxpr.consts):
        session.warn_once(
            f"The rule for {name} {source.where} closes over a value from inside the differentiated "
            "function, so the primitive rules ran in its place. Pass that value as an argument."
        )
        return None
    return jaxpr
