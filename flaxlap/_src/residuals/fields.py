"""Marks functions and modules as fields, and turns their calls into tensors while a residual is traced."""

import functools
import inspect
import traceback
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from flaxlap._src import eager, errors, keys, programs, trees, versions
from flaxlap._src.custom import copies
from flaxlap._src.ir import calls
from flaxlap._src.nnx import interceptor, subclassing
from flaxlap._src.residuals import copying
from flaxlap._src.residuals.tensors import (
    CallSite,
    FieldProgram,
    LeftToAutodiff,
    Tensor,
    plain_sites,
    tensor_p,
)
from flaxlap._src.transform.tracing import full_precision

_F = TypeVar("_F", bound=Callable[..., Any])


def scope_of(site: CallSite) -> str:
    """Returns the name scope of a plain call, by which its work can be found in the residual's jaxpr."""
    return f"flaxlap_field_{zlib.crc32(repr(site).encode())}"


def _site_of(fn: Callable[..., Any]) -> CallSite:
    """Returns the present call's site. It ends at the innermost trace, which `jit` may reuse elsewhere."""
    stack = []
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name.startswith("trace_to_jaxpr"):
            break
        stack.append((frame.f_code.co_filename, line))
    name = getattr(fn, "__qualname__", type(fn).__name__).rpartition("<locals>.")[2]
    return CallSite(name, tuple(errors.without_plumbing(stack)))


def differentiates(jaxpr: versions.Jaxpr) -> bool:
    """Tells whether any equation was made under `jvp`, on which `grad` and all the others are built."""
    return any("jvp(" in str(eqn.source_info.name_stack) for eqn in programs.equations(jaxpr))


def tensors_in(jaxpr: versions.Jaxpr) -> list[Tensor]:
    return [eqn.params["tensor"] for eqn in programs.equations(jaxpr) if eqn.primitive is tensor_p]


def _differentiates_a_field(call: Callable[[], Any]) -> bool:
    jaxpr = jax.make_jaxpr(lambda: trees.split_arrays(call())[0])()
    return any(tensor.by for tensor in tensors_in(jaxpr))


def _identity(fn: Callable[..., Any], arguments: Any, jaxpr: versions.Jaxpr) -> Hashable:
    """Returns a key that two calls share only if their derivatives are the same function too."""
    if not any(calls.has_own_derivative(eqn) for eqn in programs.equations(jaxpr)):
        return eager.jaxpr_key(jaxpr)
    # A jaxpr does not show what its custom rules do, so those have to come from the same code and options.
    leaves, structure = jax.tree.flatten((fn, arguments))
    options = [leaf for leaf in leaves if not isinstance(leaf, jax.Array)]
    return eager.jaxpr_key(jaxpr), structure, keys.key_of(options)


def _as_tensors(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], site: CallSite
) -> Any:
    """Traces the call, and returns its result with a tensor of order 0 in place of each array."""
    rebuilders = []
    are_complex = []

    def real_outputs() -> list[jax.Array]:
        result = copying.call_on_copies(fn, args, kwargs, _use_layer_rules)
        arrays, rebuild = trees.split_arrays(result)
        rebuilders.append(rebuild)
        outputs = []
        for array in arrays:
            are_complex.append(jnp.iscomplexobj(array))
            outputs += [array.real, array.imag] if are_complex[-1] else [array]
        return outputs

    # The trace closes over the arguments, so that only the arrays that it reads become its operands.
    try:
        with plain_sites(None), full_precision():
            jaxpr = programs.without_local_references(jax.make_jaxpr(real_outputs)())
    except Exception as error:
        raise LeftToAutodiff([site], f"it cannot be traced on its own: {error}") from error
    if jaxpr.effects:
        raise LeftToAutodiff([site], "it has a side effect, or reads other samples of a batch")
    # Such a rule need not be linear, as when it clips, and then no tensor of derivatives stands for it.
    if any(calls.kind_of(eqn) is calls.Kind.CUSTOM_VJP for eqn in programs.equations(jaxpr)):
        raise LeftToAutodiff(
            [site], "it holds a `custom_vjp`; a `custom_jvp` in its place would run in one pass"
        )
    # A function that differentiates another field is itself a part of the residual.
    if differentiates(jaxpr) and _differentiates_a_field(lambda: fn(*args, **kwargs)):
        return fn(*args, **kwargs)

    jaxpr, operands = versions.hoist_constants(jaxpr)
    program = FieldProgram(_identity(fn, (args, kwargs), jaxpr), jaxpr)
    outputs = range(len(jaxpr.out_avals))
    parts = (tensor_p.bind(*operands, tensor=Tensor(program, site, output)) for output in outputs)
    arrays = []
    for is_complex in are_complex:
        arrays.append(jax.lax.complex(next(parts), next(parts)) if is_complex else next(parts))
    return rebuilders[0](arrays)


def _call(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls a field. Whatever it calls in turn belongs to it, and is no field of its own."""
    if plain_sites.value is None:
        return fn(*args, **kwargs)
    site = _site_of(fn)
    if site not in plain_sites.value:
        return _as_tensors(fn, args, kwargs, site)
    with plain_sites(None), jax.named_scope(scope_of(site)):
        return fn(*args, **kwargs)


def _marked_function(fn: _F) -> _F:
    @functools.wraps(fn)
    def marked(*args: Any, **kwargs: Any) -> Any:
        return _call(fn, args, kwargs)

    return cast(_F, marked)


@jax.tree_util.register_pytree_node_class
class MarkedObject:
    """Marks a callable object, such as an Equinox module, and keeps its leaves and attributes."""

    def __init__(self, marked: Any) -> None:
        self._marked = marked

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _call(self._marked, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "_marked":  # Pickle looks for attributes before it has restored this one.
            raise AttributeError(name)
        attribute = getattr(self._marked, name)
        # A Linen module is called through `apply`.
        return _marked_function(attribute) if name == "apply" else attribute

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Lets a jitted method be marked."""
        if instance is None or not hasattr(type(self._marked), "__get__"):
            return self
        return MarkedObject(self._marked.__get__(instance, owner))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MarkedObject) and self._marked == other._marked

    def __hash__(self) -> int:
        return hash(self._marked)

    def tree_flatten(self) -> tuple[tuple[Any], None]:
        return (self._marked,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Any]) -> "MarkedObject":
        return cls(*children)


def _call_marked_module(module: Any, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Handles each call of a marked NNX module. Users' pickles hold this function's name."""
    return _call(subclassing.unintercepted(module), args, kwargs)


def field(fn: _F) -> _F:
    """Marks a network as a field, whose derivatives `one_pass` then takes in one forward pass.

    The mark alone changes nothing: outside `one_pass`, a call goes straight to `fn`. It serves as a
    decorator, also on a method.

    Args:
        fn: A function or a module, with any arguments and results. Those by which the residual differentiates
            it are its coordinates.

    Returns:
        The marked function. For an NNX module it is a module that shares its state with `fn`. For another
        callable object it has the same attributes and pytree leaves.

    Example:
        >>> import flaxlap, jax, jax.numpy as jnp
        >>> u = flaxlap.field(lambda t, x: t * jnp.sin(x))
        >>> heat = flaxlap.one_pass(lambda t, x: jax.grad(u)(t, x) - jax.grad(jax.grad(u, 1), 1)(t, x))
        >>> print(heat(jnp.float32(2), jnp.float32(jnp.pi / 2)))
        3.0
    """
    if not callable(fn):
        raise errors.ArgumentTypeError(
            f"`field` got a {type(fn).__name__} at {errors.source_line()}, which cannot be called. Mark the "
            "network's function, and not its parameters or its result."
        )
    if inspect.isfunction(fn) or inspect.ismethod(fn):
        return _marked_function(fn)
    if copies.is_module(fn):
        return subclassing.intercepted_twin(fn, _call_marked_module)
    return cast(_F, MarkedObject(fn))


def _marked_method(base: type, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(base, name))
    def marked(self: Any, *args: Any, **kwargs: Any) -> Any:
        module = subclassing.twin(self, base)
        return _call(module if name == "__call__" else getattr(module, name), args, kwargs)

    return marked


@functools.cache
def _class_with_marked_methods(base: type) -> type:
    """Makes a subclass in which `__call__` and each method that the user wrote is a field."""
    members: dict[str, Any] = {"_flaxlap_unmarked": base}
    for name in dir(base):
        method = inspect.getattr_static(base, name)
        if not inspect.isfunction(method):
            continue
        is_users = not name.startswith("__") and not method.__module__.startswith("flax.")
        if is_users or name == "__call__":
            members[name] = _marked_method(base, name)
    return subclassing.subclass_with(base, members)


def _is_stock_layer(module: Any) -> bool:
    holds_modules = any(copies.is_module(leaf) for leaf in copies.leaves(vars(module)))
    return type(module).__module__.startswith("flax.") and not holds_modules


def _modules_under(root: Any) -> list[Any]:
    from flax import nnx

    return [node for _, node in nnx.iter_graph(root, graph=True) if copies.is_module(node)]


def _mark_modules(root: Any) -> None:
    """Makes fields of `root` and the networks in it. A single layer inside a network is not worth a pass."""
    for module in _modules_under(root):
        is_marked = "_flaxlap_unmarked" in vars(type(module))
        if not is_marked and (module is root or not _is_stock_layer(module)):
            base: type = type(module)
            object.__setattr__(module, "__class__", _class_with_marked_methods(base))


def _unmark_modules(root: Any) -> None:
    for module in _modules_under(root):
        unmarked = vars(type(module)).get("_flaxlap_unmarked", type(module))
        object.__setattr__(module, "__class__", unmarked)


def _use_layer_rules(root: Any) -> None:
    """Prepares a module inside a field. A mark would hide its class's rule."""
    _unmark_modules(root)
    interceptor.intercept_in_place(root)


def call_with_modules_as_fields(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Calls `fn`, with the NNX modules among its arguments marked for the length of the call."""
    result = copying.call_on_copies(fn, args, kwargs, _mark_modules)
    # A gradient by a module is a module, and must come back with the class that the user knows.
    for leaf in filter(copies.is_nnx_object, copies.leaves(result)):
        _unmark_modules(leaf)
    return result
