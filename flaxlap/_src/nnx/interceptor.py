"""Marks each call of a layer that has a rule, so that the interpreter finds it in the jaxpr."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from flax import nnx

from flaxlap._src import errors, versions
from flaxlap._src.nnx import subclassing
from flaxlap._src.rules import marker, staging

LayerRule = Callable[..., Any]
_R = TypeVar("_R", bound=LayerRule)
_M = TypeVar("_M")

_rules: dict[type, LayerRule] = {}
# Python and Flax set members with these prefixes on every class.
_BOOKKEEPING = ("__", "_abc_", "_pytree__")


def register_layer_rule(layer_type: type) -> Callable[[_R], _R]:
    """Gives a class of NNX layers a closed-form rule, in place of any that it had.

    The rule is called as `rule(layer, *args, **kwargs)`, with a jet for each argument that depends on
    the input, and builds the layer's result with `flaxlap.jets`. If it returns `NotImplemented`, the
    primitive rules apply. Subclasses inherit it unless they override a member other than `__init__`.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> from flax import nnx
        >>> class Sine(nnx.Module):
        ...     def __call__(self, x):
        ...         return jnp.sin(x)
        >>> @flaxlap.register_layer_rule(Sine)
        ... def _rule(layer, x):
        ...     s, c = jnp.sin(x.value), jnp.cos(x.value)
        ...     return flaxlap.jets.elementwise(x, s, c, -s)
        >>> print(flaxlap.forward_laplacian(Sine())(jnp.pi / 2).laplacian)
        -1.0
    """
    if not (isinstance(layer_type, type) and issubclass(layer_type, nnx.Module)):
        raise errors.ArgumentTypeError(
            f"`register_layer_rule` got {layer_type!r} at {errors.source_line()}, which is not a subclass of "
            "`nnx.Module`. Write `@flaxlap.register_layer_rule(MyLayer)`; for a function, use "
            "`custom_laplacian`."
        )

    def register(rule: _R) -> _R:
        _rules[layer_type] = rule
        return rule

    return register


def _redefines(subclass: type, owner: type) -> bool:
    """Whether `subclass` replaces `__call__`, or any other member that the call may use."""
    names = (name for name in vars(subclass) if name == "__call__" or not name.startswith(_BOOKKEEPING))
    return any(hasattr(owner, name) for name in names)


def rule_of(layer_type: type) -> LayerRule | None:
    owner = next((base for base in layer_type.__mro__ if base in _rules), None)
    if owner is None:
        return None
    between = layer_type.__mro__[: layer_type.__mro__.index(owner)]
    return None if any(_redefines(base, owner) for base in between) else _rules[owner]


def is_graph_node(x: Any) -> bool:
    return isinstance(x, (nnx.Pytree, nnx.Variable))


def detach_nodes(tree: Any) -> tuple[list[Any], Any, Callable[[Any, Sequence[Any]], Any]]:
    """The NNX objects in a pytree, the tree without them, and a function that puts others back."""
    leaves, structure = jax.tree.flatten(tree, is_graph_node)
    places = [i for i, leaf in enumerate(leaves) if is_graph_node(leaf)]

    def attach(rest: Any, nodes: Sequence[Any]) -> Any:
        found = dict(zip(places, nodes, strict=True))
        return jax.tree.unflatten(structure, [found.get(i, leaf) for i, leaf in enumerate(rest)])

    return [leaves[i] for i in places], [None if i in places else x for i, x in enumerate(leaves)], attach


class _Reshaped(Exception):
    """The call added or removed state, or changed an argument, which a jaxpr cannot express."""


def _write_back(nodes: list[Any], updates: dict[Any, Any]) -> None:
    held = dict(nnx.iter_graph(nodes, graph=True))
    for key, new in updates.items():
        if isinstance(held[key], nnx.Variable) and held[key].ref:
            held[key][...] = new[...]
        else:
            nnx.update(nodes, nnx.from_flat_state({key: new}))


def _marked_call(layer: Any, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    layer_type = subclassing.original_class(layer)
    nodes, rest, attach = detach_nodes((layer, args, kwargs))
    graph, state = nnx.split(versions.with_plain_variables(nodes), graph=True)
    arrays, rebuild = marker.split_arrays((state, rest))
    if not arrays:
        return layer_type.__call__(layer, *args, **kwargs)
    state_size = len(marker.split_arrays(state)[0])
    found: dict[str, Any] = {}

    def assemble(xs: Sequence[Any]) -> tuple[Any, Any]:
        own_state, own_rest = rebuild(xs)
        copies = nnx.merge(graph, own_state, copy=True)
        subclassing.restore(copies[0])
        return copies, attach(own_rest, copies)

    def pure(*xs: jax.Array) -> list[Any]:
        copies, (copy, own_args, own_kwargs) = assemble(xs)
        graph_before, before = nnx.flatten(copies, graph=True)
        held = [jax.tree.leaves(variable) for variable in before.leaves]
        given = marker.fingerprint((own_args, own_kwargs), is_graph_node)
        out = copy(*own_args, **own_kwargs)
        if given != marker.fingerprint((own_args, own_kwargs), is_graph_node):
            raise _Reshaped
        graph_after, after = nnx.flatten(copies, graph=True)
        if graph_after != graph_before or any(map(is_graph_node, jax.tree.leaves(out, is_graph_node))):
            raise _Reshaped
        changed = {
            key: variable
            for (key, variable), old in zip(after, held)
            if [*map(id, jax.tree.leaves(variable))] != [*map(id, old)]
        }
        results, found["out"] = jax.tree.flatten(out)
        if not all(isinstance(y, jax.Array) for y in results):
            raise _Reshaped
        updates, found["updates"] = jax.tree.flatten(changed)
        return results + updates

    try:
        jaxpr = jax.make_jaxpr(pure)(*arrays)
    except (_Reshaped, jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError):
        return layer_type.__call__(layer, *args, **kwargs)
    count = found["out"].num_leaves

    def flat_rule(varying: Sequence[bool], xs: Sequence[Any]) -> list[Any]:
        rule = rule_of(layer_type)
        if rule is None or any(varying[:state_size]):  # a rule takes the layer's state as constant
            raise staging.Declined
        _, (copy, own_args, own_kwargs) = assemble(marker.with_jets(varying, xs))
        results = marker.flat_results(rule(copy, *own_args, **own_kwargs), found["out"], layer_type.__name__)
        return results + (pure(*xs)[count:] if found["updates"].num_leaves else [])

    flat = marker.bind(jaxpr, arrays, marker.Mark(layer_type.__name__, path, flat_rule))
    if updates := jax.tree.unflatten(found["updates"], flat[count:]):
        _write_back(nodes, updates)
    return jax.tree.unflatten(found["out"], flat[:count])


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
    if not any(isinstance(x, nnx.Module) for x in jax.tree.leaves(model, is_graph_node)):
        raise errors.ArgumentTypeError(
            f"`intercept` got a {type(model).__name__} at {errors.source_line()}, which is not an "
            "`nnx.Module`. Other models and plain functions go to `forward_laplacian` as they are."
        )
    copy = nnx.clone(model, graph=True)
    intercept_in_place(copy)
    return copy
