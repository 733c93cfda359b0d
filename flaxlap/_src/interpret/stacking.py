"""Gives a network with few directions the shape that XLA runs best, where no CPU kernel runs it.

A layer is then one matrix product and one elementwise pass, forward and backward. The product takes the value
and all derivatives as one stack of rows. Between products, each row is an array of its own.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src import tuning
from flaxlap._src.algebra.jet import JetArray, Operand, filled, is_jet
from flaxlap._src.algebra.precision import matrix_product
from flaxlap._src.algebra.split import SplitJacobian, split
from flaxlap._src.algebra.support import Shape
from flaxlap._src.interpret.context import Call, Context
from flaxlap._src.interpret.linear_map import LinearMap
from flaxlap._src.kernels.runtime import library
from flaxlap._src.kernels.runtime.op import is_split_over_devices
from flaxlap._src.passes.plan.products import Linear

REASON = "XLA runs this layer, on stacked rows"


def is_wanted(context: Context) -> bool:
    """Tells whether XLA will run the layers, and the directions are few enough for a formula each."""
    if context.algebra.size > tuning.MAX_STACKED_ROWS:
        return False
    return context.kernels == "xla" or context.expects_accelerator or library.load("cpu") is None


def _is_layer_of_one_point(shape: Shape) -> bool:
    """Larger arrays, such as the features of all electrons, are left to the kernels that read them whole."""
    features = max(shape, default=1)
    return features >= tuning.MIN_FEATURES and math.prod(shape) <= tuning.MAX_NETWORK_VECTORS * features


def takes(call: Call) -> bool:
    """Tells whether the node reads or makes a layer whose rows are stacked."""
    shapes = [x.shape for x in (*call.node.varying, *call.node.results)]
    return is_wanted(call.context) and any(_is_layer_of_one_point(shape) for shape in shapes)


def with_rows_apart(x: Operand, context: Context) -> Operand:
    """Splits the Jacobian of a layer into its rows. Anything else is returned as it is."""
    if type(x) is not JetArray or not is_wanted(context) or not _is_layer_of_one_point(x.shape):
        return x
    if is_split_over_devices(x.value):
        return x
    return dataclasses.replace(x, jacobian=split(x.jacobian))


def _side_by_side(jets: list[JetArray], directions: list[int], has_laplacian: bool) -> list[jax.Array]:
    """Joins the jets along their features. Returns the value, each direction's row, and the Laplacian."""
    columns = []
    for x in jets:
        assert isinstance(x.jacobian, SplitJacobian)
        derivatives = [x.jacobian.rows.get(direction) for direction in directions]
        if has_laplacian:
            derivatives.append(x.laplacian)
        columns.append([x.value, *(filled(row, x.value) for row in derivatives)])
    return [jnp.concatenate(pieces, -1) for pieces in zip(*columns)]


def _times_kernel(rows: list[jax.Array], kernel: jax.Array, precision: lax.PrecisionLike) -> list[jax.Array]:
    """Multiplies each row by the matrix, in one product.

    The rows are joined end to end and cut apart again, because XLA fuses less across an axis of size 1.
    """
    leading = rows[0].shape[:-1]
    stack = jnp.concatenate(rows, -1).reshape(*leading, len(rows), len(kernel))
    products = matrix_product(stack, kernel, precision)
    return jnp.split(products.reshape(*leading, -1), len(rows), -1)


def product(linear_map: LinearMap, form: Linear) -> JetArray | None:
    """Returns the jet of the product, or None unless all parts of its input have their rows apart."""
    if form.dot.params["out_sharding"] is not None or is_split_over_devices(linear_map.value):
        return None
    jets = []
    directions: set[int] = set()
    for block in linear_map.blocks:
        x = with_rows_apart(block.jet, linear_map.context)
        if not is_jet(x) or not isinstance(x.jacobian, SplitJacobian):
            return None
        if block.repeat or x.shape[:-1] != linear_map.value.shape[:-1]:
            return None
        jets.append(x)
        directions.update(x.jacobian.rows)
    if not jets:
        return None

    has_laplacian = any(x.laplacian is not None for x in jets)
    rows = _side_by_side(jets, sorted(directions), has_laplacian)
    if rows[0].shape[-1] == len(linear_map.kernel):
        value, *derivatives = _times_kernel(rows, linear_map.kernel, linear_map.precision)
    elif len(jets) == 1:
        # The other features are constant. They add to the value alone, which keeps a product of its own.
        value = linear_map.value
        derivatives = _times_kernel(rows[1:], linear_map.blocks[0].kernel, linear_map.precision)
    else:
        return None
    laplacian = derivatives.pop() if has_laplacian else None
    jacobian = SplitJacobian.of_rows(value.shape, dict(zip(sorted(directions), derivatives)))
    return JetArray(value, jacobian, laplacian)
