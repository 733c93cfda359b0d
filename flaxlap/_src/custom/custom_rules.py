"""Rules for users' own primitives and functions."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive

from flaxlap._src import errors, versions
from flaxlap._src.custom.copies import Copy
from flaxlap._src.custom.marked_call import marked_call
from flaxlap._src.passes import marker, staging

_R = TypeVar("_R", bound=Callable[..., Any])

# These are the `custom_laplacian` functions whose rules are running. Inside its rule, such a function is
# the plain one, or else the rule would call itself for ever.
_running: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("flaxlap_running", default=())


def register_primitive_rule(primitive: Primitive) -> Callable[[_R], _R]:
    """Gives a JAX primitive a rule, in place of any that it had.

    The rule is called as `rule(*args, **params)`, with a jet for each operand that depends on the input,
    and builds the result with `flaxlap.jets`. If it returns `NotImplemented`, the built-in rules apply.

    Example:
        >>> import flaxlap, jax.extend, jax.numpy as jnp
        >>> cube_p = jax.extend.core.Primitive("cube")
        >>> _ = cube_p.def_impl(lambda x: x**3), cube_p.def_abstract_eval(lambda x: x)
        >>> @flaxlap.register_primitive_rule(cube_p)
        ... def _rule(x):
        ...     return flaxlap.jets.elementwise(x, cube_p.bind(x.value), 3 * x.value**2, 6 * x.value)
        >>> print(flaxlap.forward_laplacian(cube_p.bind)(2.0).laplacian)
        12.0
    """
    if not isinstance(primitive, Primitive):
        raise errors.ArgumentTypeError(
            f"`register_primitive_rule` got {primitive!r} at {errors.source_line()}, which is not a JAX "
            "primitive. Write `@flaxlap.register_primitive_rule(my_p)`; for a function, use "
            "`custom_laplacian`."
        )

    def register(rule: _R) -> _R:
        def flat_rule(
            eqn: versions.Equation, varying: Sequence[bool], args: Sequence[jax.Array]
        ) -> list[jax.Array]:
            results = rule(*marker.with_jets(varying, args), **eqn.params)
            if isinstance(results, (tuple, list)):
                results = list(results)
            elif results is not NotImplemented:
                results = [results]
            list_of_outputs = jax.tree.structure([0] * len(eqn.outvars))
            return marker.flat_results(results, list_of_outputs, f"`{primitive.name}`")

        staging.primitive_rules[primitive] = flat_rule
        return rule

    return register


def _arguments_for_rule(rule: Any, fn: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Returns the arguments of a call of `fn` in a way that `rule` accepts.

    They stay as they were passed if the rule's signature allows that. Otherwise they go by position, with
    the defaults of `fn` filled in, as `jax.custom_jvp` passes them.
    """
    try:
        inspect.signature(rule).bind(*args, **kwargs)
    except TypeError:
        bound = inspect.signature(fn).bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.args, bound.kwargs
    return args, kwargs


class custom_laplacian:
    """Wraps a function so that it can be given a rule, in the manner of `jax.custom_jvp`.

    The rule is called with the function's arguments, with a jet for each array that depends on the
    input, and builds the result with `flaxlap.jets`. If it returns `NotImplemented`, or there is none,
    the primitive rules apply. Everywhere else, `jax.grad` included, the function is unchanged.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> g = flaxlap.custom_laplacian(jnp.exp)
        >>> @g.defrule
        ... def _rule(x):
        ...     y = jnp.exp(x.value)
        ...     return flaxlap.jets.elementwise(x, y, y, y)
        >>> print(flaxlap.forward_laplacian(g)(0.0).laplacian)
        1.0
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise errors.ArgumentTypeError(
                f"`custom_laplacian` got a {type(fn).__name__} at {errors.source_line()}. Pass a function."
            )
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._rule: Callable[..., Any] | None = None

    def defrule(self, rule: _R) -> _R:
        """Sets the rule. This method can be used as a decorator."""
        self._rule = rule
        return rule

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        rule = self._rule
        if rule is None or self in _running.get():
            return self._fn(*args, **kwargs)

        def call_rule(arguments: Copy) -> Any:
            rule_args, rule_kwargs = _arguments_for_rule(rule, self._fn, *arguments.tree)
            token = _running.set((*_running.get(), self))
            try:
                return rule(*rule_args, **rule_kwargs)
            finally:
                _running.reset(token)

        name = getattr(self._fn, "__name__", "function")
        return marked_call(self._fn, args, kwargs, call_rule, name)
