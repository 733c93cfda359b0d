"""An NNX module or any pytree, as lists of arrays."""

import dataclasses
import enum
import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors, versions
from flaxlap._src.passes import presets

Path = tuple[Hashable, ...]
SampleFunction = Callable[[Any, Any], Any]  # fn(model, sample)


class _Role(enum.Enum):
    PARAMETER = enum.auto()
    REST = enum.auto()


def _is_nnx(x: object, kind: str) -> bool:
    nnx = sys.modules.get("flax.nnx")  # whoever has one of its objects has imported it
    return nnx is not None and isinstance(x, getattr(nnx, kind))


def is_variable(x: object) -> bool:
    return _is_nnx(x, "Variable")


def leaf_paths(tree: Any) -> list[Path]:
    """The path of each leaf, whether or not an NNX Variable holds it."""
    nodes = jax.tree.leaves_with_path(tree, is_variable)
    name = lambda key: next((getattr(key, a) for a in ("key", "name", "idx") if hasattr(key, a)), str(key))
    return [tuple(map(name, keys)) for keys, node in nodes for _ in jax.tree.leaves(node)]


def show(path: Path) -> str:
    return "/".join(map(str, path))


def by_name(tree: Any) -> dict[str, Any]:
    return dict(zip(map(show, leaf_paths(tree)), jax.tree.leaves(tree)))


def working_dtype(*arrays: jax.typing.ArrayLike | np.dtype) -> np.dtype:
    """Their common type, with at least 32 bits."""
    return np.result_type(*(np.float32 if t.itemsize < 4 else t for t in map(jnp.result_type, arrays)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Parts:
    """A model's parameters and its other arrays."""

    params: list[jax.Array]
    rest: list[jax.Array]
    is_module: bool = dataclasses.field(metadata=dict(static=True))
    structure: jax.tree_util.PyTreeDef = dataclasses.field(metadata=dict(static=True))
    # For each leaf: its path, and its role or else the leaf itself.
    leaves: tuple[tuple[Path, object], ...] = dataclasses.field(metadata=dict(static=True))

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(path for path, role in self.leaves if role is _Role.PARAMETER)

    @property
    def other_paths(self) -> tuple[Path, ...]:
        return tuple(path for path, role in self.leaves if role is not _Role.PARAMETER)

    def _tree(self, params: Sequence[Any], rest: Sequence[Any], static: Callable[[object], object]) -> Any:
        arrays = {_Role.PARAMETER: iter(params), _Role.REST: iter(rest)}
        leaves = [next(arrays[x]) if isinstance(x, _Role) else static(x) for _, x in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)

    def merge(self) -> Any:
        """The model. A module is a copy, so calling it changes nothing."""
        tree = self._tree(self.params, self.rest, lambda x: x)
        return sys.modules["flax.nnx"].merge(*tree, copy=True) if self.is_module else tree

    def as_update(self, steps: Sequence[jax.Array]) -> Any:
        """A tree like a gradient, with one of `steps` for each parameter."""
        if self.is_module:
            return self._tree(steps, self.rest, lambda x: x)[1]
        still = [jnp.zeros_like(x) if jnp.issubdtype(x.dtype, jnp.integer) else None for x in self.rest]
        return self._tree(steps, still, lambda _: None)

    def with_newer(self, arrays: dict[str, jax.Array]) -> "Parts":
        newer = lambda role: [arrays.get(show(path)) for path, own in self.leaves if own is role]
        params, rest = (
            [old if new is None else new for old, new in zip(olds, newer(role))]
            for olds, role in ((self.params, _Role.PARAMETER), (self.rest, _Role.REST))
        )
        return dataclasses.replace(self, params=params, rest=rest)


def _role_of(leaf: object) -> object:
    if isinstance(leaf, (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)):
        return _Role.PARAMETER if jnp.issubdtype(leaf.dtype, jnp.inexact) else _Role.REST
    return _Role.PARAMETER if isinstance(leaf, (float, complex)) else leaf


def split(model: Any, wrt: Any = None) -> Parts:
    """The parameters are a module's variables that `wrt` selects, or a pytree's floating-point leaves."""
    roles: list[object]
    if is_module := _is_nnx(model, "Module"):
        nnx = sys.modules["flax.nnx"]
        wrt = nnx.Param if wrt is None else wrt
        tree = _, trained, others = nnx.split(versions.with_plain_variables(model), wrt, ..., graph=True)
        own, other = leaf_paths(trained), leaf_paths(others)
        paths, roles = own + other, [*[_Role.PARAMETER] * len(own), *[_Role.REST] * len(other)]
        if not own:
            raise errors.ArgumentValueError(
                f"`wrt={wrt!r}` selects no variable of the model at {errors.source_line()}. Widen the filter."
            )
        for path, following, leaf in zip(own, [*own[1:], None], jax.tree.leaves(trained)):
            if path == following or _role_of(leaf) is not _Role.PARAMETER:
                raise errors.ArgumentTypeError(
                    f"Each parameter must be one real or complex array, and {show(path)} is not, at "
                    f"{errors.source_line()}. Hold it in another kind of variable."
                )
    else:
        tree, paths, roles = model, leaf_paths(model), [*map(_role_of, jax.tree.leaves(model))]
        if not any(role is _Role.PARAMETER for role in roles):
            raise errors.ArgumentTypeError(
                f"The {type(model).__name__} given as parameters at {errors.source_line()} holds no real or "
                "complex array. Pass an `nnx.Module`, or a pytree of parameters."
            )
        if wrt is not None:
            raise errors.ArgumentTypeError(
                f"`wrt` at {errors.source_line()} filters an `nnx.Module` only. Pass just the parameters to "
                "train, and let `fn` close over the others."
            )
    leaves, structure = jax.tree.flatten(tree)
    params, rest = ([x for x, own in zip(leaves, roles) if own is role] for role in _Role)
    return Parts(params, rest, is_module, structure, tuple(zip(paths, roles)))


def real_vector(arrays: Sequence[jax.Array]) -> jax.Array:
    """All the real parts, and then the imaginary parts of the complex arrays."""
    parts = [y.real.ravel() for y in arrays] + [y.imag.ravel() for y in arrays if jnp.iscomplexobj(y)]
    return jnp.concatenate(parts, dtype=functools.reduce(jnp.promote_types, (y.dtype for y in parts)))


def trace(fn: SampleFunction | None, parts: Parts, sample: Any) -> tuple[versions.Jaxpr, Any]:
    """A jaxpr from the leaves of (parts, sample) to the `real_vector` of fn, and the shapes of fn."""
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

    with presets.as_full_precision():  # a program for each platform would hide the layers
        return versions.without_local_references(jax.make_jaxpr(real_outputs)(parts, sample)), shapes[0]
