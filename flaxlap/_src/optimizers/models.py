"""An NNX module or any pytree, as lists of arrays."""

import contextlib
import dataclasses
import enum
import functools
import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors, programs, versions
from flaxlap._src.passes import presets

Path = tuple[Hashable, ...]
Key = tuple[str, ...]  # A path is kept as text, since a checkpoint may give back an index as a string.
SampleFunction = Callable[[Any, Any], Any]  # It is called as fn(model, sample).
Terms = SampleFunction | Sequence[SampleFunction]  # There is one function, or one for each term of a sum.


@contextlib.contextmanager
def implicit_promotion() -> Iterator[None]:
    """Lets the optimizers mix ranks and dtypes, also for a user whose own code may not. It decorates too."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


class _Role(enum.Enum):
    PARAMETER = enum.auto()
    REST = enum.auto()


def _is_nnx(x: object, kind: str) -> bool:
    nnx = sys.modules.get("flax.nnx")  # Whoever has one of its objects has imported it.
    return nnx is not None and isinstance(x, getattr(nnx, kind))


def is_variable(x: object) -> bool:
    return _is_nnx(x, "Variable")


def _as_path(keys: Sequence[Any]) -> Path:
    """Turns JAX's keys of a leaf into the plain names and indices that they hold."""
    path = []
    for key in keys:
        held = [getattr(key, attribute) for attribute in ("key", "name", "idx") if hasattr(key, attribute)]
        path.append(held[0] if held else str(key))
    return tuple(path)


def leaf_paths(tree: Any) -> list[Path]:
    """Returns the path of each leaf.

    An NNX Variable adds nothing to the path unless it holds several leaves.
    """
    paths = []
    for keys, node in jax.tree.leaves_with_path(tree, is_variable):
        inner = jax.tree.leaves_with_path(node)
        for inner_keys, _ in inner:
            paths.append(_as_path(keys if len(inner) == 1 else keys + inner_keys[1:]))
    return paths


def show(path: Path) -> str:
    return "/".join(map(str, path))


def key_of(path: Path) -> Key:
    return tuple(map(str, path))


def by_key(tree: Any) -> dict[Key, Any]:
    """Returns the leaves of a pytree, by the keys of their paths."""
    return dict(zip(map(key_of, leaf_paths(tree)), jax.tree.leaves(tree)))


def functions_of(fn: Any) -> tuple[SampleFunction, ...]:
    """Returns the function of each term. It raises unless `fn` is a function or several."""
    if callable(fn):
        return (fn,)
    if not isinstance(fn, (tuple, list)) or not fn or not all(map(callable, fn)):
        raise errors.ArgumentTypeError(
            f"`fn` is {fn!r} at {errors.source_line()}. Pass a function, or a tuple of functions."
        )
    return tuple(fn)


def for_each_term(fn: Any, name: str, value: Any) -> list[Any]:
    """Returns the argument called `name`, as a list with an entry for each function in `fn`."""
    if fn is None or callable(fn):
        return [value]
    count = len(functions_of(fn))
    if value is None:
        return [None] * count
    if not isinstance(value, (tuple, list)) or len(value) != count:
        raise errors.ArgumentValueError(
            f"`fn` has {count} functions at {errors.source_line()}. Give `{name}` as a tuple with an entry "
            "for each."
        )
    return list(value)


def working_dtype(*arrays: jax.typing.ArrayLike | np.dtype) -> np.dtype:
    """Returns the common dtype of the arrays, with at least 32 bits."""
    dtypes = [jnp.result_type(array) for array in arrays]
    return np.result_type(*(np.float32 if dtype.itemsize < 4 else dtype for dtype in dtypes))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Parts:
    """A model's parameters and its other arrays."""

    params: list[jax.Array]
    rest: list[jax.Array]
    is_module: bool = dataclasses.field(metadata=dict(static=True))
    structure: jax.tree_util.PyTreeDef = dataclasses.field(metadata=dict(static=True))
    # Each leaf has its path here, with its role if it is an array, and else with the leaf itself.
    leaves: tuple[tuple[Path, object], ...] = dataclasses.field(metadata=dict(static=True))
    # The fields above are the key of a compiled step, and by themselves would take the leaf 1 for True.
    leaf_types: tuple[type, ...] = dataclasses.field(metadata=dict(static=True))

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(path for path, role in self.leaves if role is _Role.PARAMETER)

    @property
    def other_paths(self) -> tuple[Path, ...]:
        return tuple(path for path, role in self.leaves if role is not _Role.PARAMETER)

    def _tree(self, params: Sequence[Any], rest: Sequence[Any], static: Callable[[object], object]) -> Any:
        """Puts these arrays in the places of the model's own, and `static(leaf)` in any other leaf's."""
        arrays = {_Role.PARAMETER: iter(params), _Role.REST: iter(rest)}
        leaves = [next(arrays[x]) if isinstance(x, _Role) else static(x) for _, x in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)

    def merge(self) -> Any:
        """Returns the model. A module is a copy, so calling it changes nothing."""
        tree = self._tree(self.params, self.rest, lambda x: x)
        return sys.modules["flax.nnx"].merge(*tree, copy=True) if self.is_module else tree

    def as_update(self, steps: Sequence[jax.Array]) -> Any:
        """Returns a tree like a gradient, with one of `steps` for each parameter."""
        if self.is_module:
            return self._tree(steps, self.rest, lambda x: x)[1]
        still = [jnp.zeros_like(x) if jnp.issubdtype(x.dtype, jnp.integer) else None for x in self.rest]
        return self._tree(steps, still, lambda _: None)

    def _arrays_by_key(self) -> dict[Key, Any]:
        rest_paths = [path for path, role in self.leaves if role is _Role.REST]
        return dict(zip(map(key_of, [*self.paths, *rest_paths]), [*self.params, *self.rest], strict=True))

    def _filled(self, arrays: Mapping[Key, Any]) -> "Parts":
        params = [arrays[key_of(path)] for path, role in self.leaves if role is _Role.PARAMETER]
        rest = [arrays[key_of(path)] for path, role in self.leaves if role is _Role.REST]
        return dataclasses.replace(self, params=params, rest=rest)

    def with_newer(self, arrays: Mapping[Key, Any]) -> "Parts":
        """Returns the same model, with these arrays in place of its own."""
        return self._filled({**self._arrays_by_key(), **arrays})

    def with_fixed(self, keys: Collection[Key]) -> "Parts":
        """Returns the same model, in which these parameters count among the other arrays."""
        leaves = tuple((path, _Role.REST if key_of(path) in keys else role) for path, role in self.leaves)
        return dataclasses.replace(self, leaves=leaves)._filled(self._arrays_by_key())


def _role_of(leaf: object) -> object:
    """Returns the role of an array or an inexact number. Any other leaf is static, and stands for itself."""
    if isinstance(leaf, (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)):
        return _Role.PARAMETER if jnp.issubdtype(leaf.dtype, jnp.inexact) else _Role.REST
    return _Role.PARAMETER if isinstance(leaf, (float, complex)) else leaf


def _flatten_module(module: Any, wrt: Any) -> tuple[Any, list[Path], list[object]]:
    """Returns a module as a pytree of arrays, with the path and the role of each leaf."""
    nnx = sys.modules["flax.nnx"]
    wrt = nnx.Param if wrt is None else wrt
    tree = nnx.split(versions.with_plain_variables(module), wrt, ..., graph=True)
    _, trained, others = tree
    trained_paths = leaf_paths(trained)
    other_paths = leaf_paths(others)
    if not trained_paths:
        raise errors.ArgumentValueError(
            f"`wrt={wrt!r}` selects no variable of the model at {errors.source_line()}. Widen the filter."
        )
    for keys, variable in jax.tree.leaves_with_path(trained, is_variable):
        held = jax.tree.leaves(variable)
        if len(held) > 1 or any(_role_of(leaf) is not _Role.PARAMETER for leaf in held):
            raise errors.ArgumentTypeError(
                f"Each parameter must be one real or complex array, and {show(_as_path(keys))} is not, at "
                f"{errors.source_line()}. Hold it in another kind of variable."
            )
    roles: list[object] = [_Role.PARAMETER] * len(trained_paths)
    roles += [_Role.REST] * len(other_paths)
    return tree, trained_paths + other_paths, roles


def _roles_in_pytree(tree: Any, wrt: Any) -> list[object]:
    roles = [_role_of(leaf) for leaf in jax.tree.leaves(tree)]
    if not any(role is _Role.PARAMETER for role in roles):
        raise errors.ArgumentTypeError(
            f"The {type(tree).__name__} given as parameters at {errors.source_line()} holds no real or "
            "complex array. Pass an `nnx.Module`, or a pytree of parameters."
        )
    if wrt is not None:
        raise errors.ArgumentTypeError(
            f"`wrt` at {errors.source_line()} filters an `nnx.Module` only. Pass just the parameters to "
            "train, and let `fn` close over the others."
        )
    return roles


def split(model: Any, wrt: Any = None) -> Parts:
    """Takes the model apart.

    The parameters are a module's variables that `wrt` selects, or a pytree's floating-point leaves.
    """
    is_module = _is_nnx(model, "Module")
    if is_module:
        tree, paths, roles = _flatten_module(model, wrt)
    else:
        tree = model
        paths = leaf_paths(model)
        roles = _roles_in_pytree(model, wrt)
    leaves, structure = jax.tree.flatten(tree)
    return Parts(
        params=[leaf for leaf, role in zip(leaves, roles) if role is _Role.PARAMETER],
        rest=[leaf for leaf, role in zip(leaves, roles) if role is _Role.REST],
        is_module=is_module,
        structure=structure,
        leaves=tuple(zip(paths, roles)),
        leaf_types=tuple(map(type, roles)),
    )


def real_vector(arrays: Sequence[jax.Array]) -> jax.Array:
    """Returns all the real parts, and then the imaginary parts of the complex arrays."""
    pieces = [y.real.ravel() for y in arrays]
    pieces += [y.imag.ravel() for y in arrays if jnp.iscomplexobj(y)]
    dtype = functools.reduce(jnp.promote_types, [piece.dtype for piece in pieces])
    return jnp.concatenate(pieces, dtype=dtype)


def trace(fn: SampleFunction | None, parts: Parts, sample: Any) -> tuple[versions.Jaxpr, Any]:
    """Returns a jaxpr from the leaves of (parts, sample) to the `real_vector` of fn, and the shapes of fn."""
    shapes = []

    def real_outputs(parts: Parts, sample: Any) -> jax.Array:
        model = parts.merge()
        if fn is None and not callable(model):
            raise errors.ArgumentTypeError(
                f"The parameters at {errors.source_line()} cannot be called. Pass "
                "`fn=lambda params, sample: ...`, returning the model's output for one sample."
            )
        out = jax.tree.map(jnp.asarray, model(sample) if fn is None else fn(model, sample))
        shapes.append(jax.tree.map(lambda y: jax.ShapeDtypeStruct(y.shape, y.dtype), out))
        inexact = [y for y in jax.tree.leaves(out) if jnp.issubdtype(y.dtype, jnp.inexact)]
        if not any(y.size for y in inexact):
            raise errors.ArgumentTypeError(
                f"The function given at {errors.source_line()} returns no real or complex array. "
                "Pass `fn=lambda model, sample: ...`, returning the output whose derivative is wanted."
            )
        return real_vector(inexact)

    # Any other precision would give a program for each platform, which hides the layers.
    with presets.as_full_precision():
        return programs.without_local_references(jax.make_jaxpr(real_outputs)(parts, sample)), shapes[0]
