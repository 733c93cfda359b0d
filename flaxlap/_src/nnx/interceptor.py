"""Marks each call of a layer that has a rule, so that the interpreter finds it in the jaxpr."""

import operator
from typing import Any, TypeVar

from flaxlap._src import errors
from flaxlap._src.custom import copies, jets
from flaxlap._src.custom.marked_call import contents, marked_call
from flaxlap._src.nnx import subclassing
from flaxlap._src.nnx.registry import rule_of

_M = TypeVar("_M")


def _call_rule(arguments: copies.Copy) -> Any:
    """Calls the rule of the layer that is the first argument. Returns `NotImplemented` if none applies."""
    args, kwargs = arguments.tree
    layer = args[0]
    rule = rule_of(type(layer), vars(layer))
    if rule is None:
        return NotImplemented
    # A rule takes the layer's state as constant, so it would be wrong for state that depends on the input.
    state = [contents(mutable) for mutable in arguments.mutables]
    if any(jets.is_jet(leaf) for leaf in copies.leaves(state)):
        return NotImplemented
    return rule(*args, **kwargs)


def _marked_call(intercepted: Any, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Handles each call of an intercepted layer. Users' pickles hold this function's name."""
    layer = subclassing.unintercepted(intercepted)
    if rule_of(type(layer), vars(layer)) is None:
        # The class has been patched since the layer was intercepted.
        return layer(*args, **kwargs)
    return marked_call(operator.call, (layer, *args), kwargs, _call_rule, type(layer).__name__, path)


def _has_rule(layer_type: type) -> bool:
    return rule_of(layer_type) is not None


def intercept_in_place(root: Any) -> None:
    """Changes each layer under `root` that has a rule, so that its calls are marked."""
    subclassing.install(root, _marked_call, _has_rule)


def intercept(model: _M) -> _M:
    """Returns a copy of an NNX model whose layers use their Laplacian rules wherever it is called from.

    The copy has the same outputs, gradients, state updates and `nnx.state` tree, and `isinstance` holds
    for each layer. It is needed only for a model that the differentiated function closes over.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> from flax import nnx
        >>> model = flaxlap.intercept(nnx.Linear(3, 1, rngs=nnx.Rngs(0)))
        >>> flaxlap.forward_laplacian(lambda x: jnp.tanh(model(x)))(jnp.ones(3)).jacobian.shape
        (1, 3)
    """
    if not any(copies.is_module(leaf) for leaf in copies.leaves(model)):
        raise errors.ArgumentTypeError(
            f"`intercept` got a {type(model).__name__} at {errors.source_line()}, which is not an "
            "`nnx.Module`. Other models and plain functions go to `forward_laplacian` as they are."
        )
    from flax import nnx

    clone = nnx.clone(model, graph=True)
    # The clone still shares NumPy arrays and static containers with the model.
    copy = copies.Copy(clone, plain=False).tree
    intercept_in_place(copy)
    return copy
