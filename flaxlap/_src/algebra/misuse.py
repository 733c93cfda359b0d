"""Clear errors for all that Python, NumPy and JAX could ask of an operator, and that it cannot do."""

from collections.abc import Callable
from typing import NoReturn

from flaxlap._src import errors

APPLY_FIRST = (
    "It has no value of its own: apply it with `flaxlap.derivatives(fn, operator)(x)`, and compute with the "
    "result."
)
_COLLECT = "It is one operator. Put several in a tuple or a NumPy array."
_NO_INVERSE = "That is no differential operator. Divide only by numbers, with `/`."
_COMPOSE = "Compose operators with `*`, and apply one with `flaxlap.derivatives(fn, operator)(x)`."
_POWER = "Only an operator to a whole power is an operator, as in `x**2`."


def error(action: str, remedy: str) -> errors.ArgumentTypeError:
    return errors.ArgumentTypeError(f"A differential operator {action} at {errors.source_line()}. {remedy}")


def _refusal(action: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise error(action, remedy)

    return refuse


class RefusesMisuse:
    """The base of `Operator` that holds the special methods which only raise."""

    __call__ = _refusal("is called", "Apply it with `flaxlap.derivatives(fn, operator)(x)`.")
    __getitem__ = __setitem__ = __delitem__ = _refusal("is indexed or unpacked", _COLLECT)
    __len__ = __contains__ = _refusal("is used as a collection", _COLLECT)
    __matmul__ = __rmatmul__ = _refusal("is used with `@`", _COMPOSE)
    __rtruediv__ = _refusal("is used as a divisor", _NO_INVERSE)
    __floordiv__ = __rfloordiv__ = _refusal("is used with `//`", _NO_INVERSE)
    __mod__ = __rmod__ = __divmod__ = __rdivmod__ = _refusal("is used with `%` or `divmod`", _NO_INVERSE)
    __rpow__ = _refusal("is used as an exponent", _POWER)
    __xor__ = __rxor__ = _refusal("is used with `^`", _POWER)
    __and__ = __rand__ = __or__ = __ror__ = __invert__ = _refusal("is used with `&`, `|` or `~`", _COMPOSE)
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _refusal("is used with `<<` or `>>`", _COMPOSE)
    __lt__ = __le__ = __gt__ = __ge__ = _refusal("is compared by size", APPLY_FIRST)
    __abs__ = _refusal("is passed to `abs`", APPLY_FIRST)
    __float__ = __complex__ = __int__ = __index__ = _refusal("is used as a number", APPLY_FIRST)
    __round__ = __trunc__ = __floor__ = __ceil__ = _refusal("is rounded", APPLY_FIRST)

    @property
    def dtype(self) -> NoReturn:
        """JAX reads this to make an array of an object. It would replace a TypeError by its own message."""
        raise errors.ArgumentValueError(
            f"A differential operator is used as a JAX array at {errors.source_line()}. {APPLY_FIRST} Keep "
            "several in a tuple or a NumPy array, and pass them through `jit` as static arguments."
        )
