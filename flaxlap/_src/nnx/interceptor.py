"""Marks each call of a layer that has a rule, so that the interpreter finds it in the jaxpr."""

import operator
from typing import Any, TypeVar

from flaxlap._src import errors
from flaxlap._src.custom import copies, jets
from flaxlap._src.custom.marked_call import contents, marked_call
from flaxlap._src.nnx import subclassing
from flaxlap._src.nnx.registry import rule_of

_M = TypeVar("_M")


def _by_rule(copy: copies.Copy) -> Any:
    (layer, *args), kwargs = copy.tree
    rule = rule_of(type(layer), vars(layer))
    # A rule takes the layer's state as constant.
    if rule is None or any(map(jets.is_jet, copies.leaves([*map(contents, copy.mutables)]))):
        return NotImplemented
    return rule(layer, *args, **kwargs)


def _marked_call(intercepted: Any, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    layer = subclassing.unintercepted(intercepted)
    if rule_of(type(layer), vars(layer)) is None:  # the class was patched since
        return layer(*args, **kwargs)
    return marked_call(operator.call, (layer, *args), kwargs, _by_rule, type(layer).__name__, path)


def intercept_in_place(root: Any) -> None:
    subclassing.install(root, _marked_call, lambda layer_type: rule_of(layer_type) is not None)


def intercept(model: _M) -> _M:
    """A copy of an NNX model whose layers use their Laplacian rules wherever it is called from.

    The copy has the same outputs, gradients, state updates and `nnx.state` tree, and `isinstance` holds
    for each layer. It is needed only for a model that the differentiated function closes over.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> from flax import nnx
        >>> model = flaxlap.intercept(nnx.Linear(3, 1, rngs=nnx.Rngs(0)))
        >>> flaxlap.forward_laplacian(lambda x: jnp.tanh(model(x)))(jnp.ones(3)).jacobian.shape
        (1, 3)
    """
    if not any(map(copies.is_module, copies.leaves(model))):
        raise errors.ArgumentTypeError(
            f"`intercept` got a {type(model).__name__} at {errors.source_line()}, which is not an "
            "`nnx.Module`. Other models and plain functions go to `forward_laplacian` as they are."
        )
    from flax import nnx

    copy = copies.Copy(nnx.clone(model, graph=True), plain=False).tree
    intercept_in_place(copy)
    return copy
