"""Operands for every op, with ragged sizes and each optional operand, for any back end."""

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src.kernels.attention import attention
from flaxlap._src.kernels.dense import dense, product
from flaxlap._src.kernels.elementwise import elementwise
from flaxlap._src.kernels.factors import column_sizes, elimination, inverse, rotation, split_inverse
from flaxlap._src.kernels.grouped import grouped
from flaxlap._src.kernels.inner import inner
from flaxlap._src.kernels.norm import layer_norm, rms_norm
from flaxlap._src.kernels.row_sums import row_sums
from flaxlap._src.kernels.slogdet import slogdet
from flaxlap._src.kernels.traces import traces

# Each operand's axes, by letter. "1" replaces the letter of an axis that the operand shares.
_ACTIVATION = dict(first="ro", second="ro", keep="ro", diagonal="rk", gram="rkk", prescale="ro")
_NORM = dict(jacobian="kro", unit="ro", inverse="r1", laplacian="ro", scale="ro", diagonal="rk")
AXES = {
    dense: dict(jacobian="krf", kernel="fo", laplacian="rf", side_jacobian="kre", side_kernel="eo")
    | dict(jacobian_offset="kro", laplacian_offset="ro", residual="kro", residual_scale="", **_ACTIVATION),
    product: dict(rows="rf", kernel="fo"),
    grouped: dict(jacobian="kgf", kernel="gfo"),
    inner: dict(left="kro", right="kro"),
    row_sums: dict(jacobian="knf", table="rm"),
    elementwise: dict(jacobian="kro", laplacian="ro", offset="kro", **_ACTIVATION),
    layer_norm: _NORM,
    rms_norm: _NORM,
    attention: dict(probabilities="hnm", query="nhd", key="mhd", value="mhe")
    | dict(query_jacobian="knhd", key_jacobian="kmhd", value_jacobian="kmhe")
    | dict(query_laplacian="nhd", key_laplacian="mhd", value_laplacian="mhe")
    | dict(bias_jacobian="khnm", bias_laplacian="hnm", mask="hnm", diagonal="k"),
    slogdet: dict(matrix="gnn", jacobian="kgnn", laplacian="gnn", diagonal="k"),
    **{op: dict(matrix="gnn") for op in (inverse, split_inverse)},
    column_sizes: dict(jacobian="kn"),
    rotation: dict(gram="nn", sizes="n", start="nn"),
    elimination: dict(gram="nn"),
    traces: dict(transposed="gnn", jacobian="kgnn"),
}
_REQUIRED = {
    dense: 2,
    grouped: 2,
    inner: 2,
    row_sums: 2,
    product: 2,
    elementwise: 2,
    layer_norm: 3,
    rms_norm: 3,
    attention: 10,
    slogdet: 2,
    traces: 2,
    inverse: 1,
    split_inverse: 1,
    column_sizes: 1,
    rotation: 3,
    elimination: 1,
}

# name -> (op, sizes, optional operands); "name:r" shares that operand along r.
CASES = {
    "dense_bare": (dense, dict(k=1, r=1, f=1, o=2), ""),
    "dense_product": (dense, dict(k=5, r=7, f=19, o=37), "laplacian"),
    "dense_tanh": (dense, dict(k=3, r=41, f=33, o=100), "laplacian first second"),
    "dense_relu": (dense, dict(k=7, r=2, f=8, o=64), "first keep laplacian_offset"),
    "dense_everything": (
        dense,
        dict(k=13, r=5, f=17, e=6, o=71),
        "laplacian side_jacobian side_kernel jacobian_offset:r laplacian_offset first second keep diagonal",
    ),
    "dense_prescaled": (
        dense,
        dict(k=5, r=3, f=9, o=77),
        "laplacian laplacian_offset first second prescale residual",
    ),
    "dense_gram": (dense, dict(k=23, r=3, f=9, o=21), "laplacian jacobian_offset first second gram"),
    "dense_many_slots": (dense, dict(k=203, r=2, f=40, o=67), "first second gram:r"),
    "dense_residual": (dense, dict(k=5, r=3, f=12, o=41), "laplacian residual"),
    "dense_scaled_residual": (dense, dict(k=4, r=9, f=7, o=70), "first second keep residual residual_scale"),
    "dense_sparse_side": (dense, dict(k=29, r=2, f=5, e=45, o=19), "laplacian side_jacobian side_kernel"),
    "dense_split_by_columns": (dense, dict(k=6, r=3, f=150, o=203), "laplacian first second jacobian_offset"),
    "product_split_by_columns": (product, dict(r=19, f=170, o=131), ""),
    "inner": (inner, dict(k=11, r=3, o=37), ""),
    "inner_repeated": (inner, dict(k=4, r=5, o=64), "right:o"),
    "row_sums_gather": (row_sums, dict(k=3, n=5, r=9, m=1, f=16), ""),
    "row_sums_segments": (row_sums, dict(k=4, n=5, r=3, m=6, f=43), ""),
    "grouped_many": (grouped, dict(k=7, g=150, f=8, o=8), ""),
    "product": (product, dict(r=131, f=23, o=50), ""),
    "grouped_ragged": (grouped, dict(k=13, g=5, f=7, o=21), ""),
    "grouped_whole": (grouped, dict(k=3, g=2, f=8, o=16), ""),
    "elementwise_bare": (elementwise, dict(k=1, r=1, o=1), ""),
    "elementwise_plain": (elementwise, dict(k=9, r=6, o=77), "second laplacian"),
    "elementwise_masked": (elementwise, dict(k=4, r=33, o=16), "second keep diagonal:r"),
    "elementwise_diagonal": (elementwise, dict(k=70, r=3, o=131), "second laplacian diagonal"),
    "elementwise_prescaled": (elementwise, dict(k=5, r=3, o=77), "second laplacian keep diagonal prescale"),
    "elementwise_gram": (elementwise, dict(k=14, r=3, o=35), "second laplacian gram"),
    "layer_norm_bare": (layer_norm, dict(k=1, r=1, o=2), ""),
    "layer_norm_scaled": (layer_norm, dict(k=6, r=5, o=83), "laplacian scale:r diagonal"),
    "layer_norm_wide": (layer_norm, dict(k=21, r=3, o=256), "laplacian scale"),
    "rms_norm_scaled": (rms_norm, dict(k=7, r=4, o=45), "laplacian scale diagonal:r"),
    "attention_bare": (attention, dict(k=1, h=1, n=1, m=1, d=1, e=1), ""),
    "attention_self": (attention, dict(k=6, h=2, n=14, m=14, d=16, e=16), ""),
    "attention_cross": (
        attention,
        dict(k=5, h=3, n=7, m=19, d=5, e=35),
        "bias_jacobian bias_laplacian mask diagonal",
    ),
    "attention_shared": (
        attention,
        dict(k=3, h=2, n=13, m=4, d=9, e=3),
        "bias_jacobian:h bias_laplacian:h mask:h",
    ),
    "slogdet_bare": (slogdet, dict(k=1, g=1, n=1), ""),
    "slogdet_small": (slogdet, dict(k=7, g=5, n=7), "laplacian diagonal"),
    "slogdet_medium": (slogdet, dict(k=4, g=2, n=21), "laplacian"),
    "slogdet_large": (slogdet, dict(k=2, g=1, n=64), "laplacian"),
    **{
        f"{op}_{n}": (op, dict(g=2, k=5, n=n), "")
        for op in (inverse, split_inverse, column_sizes, rotation, elimination)
        for n in (1, 37)
    },
}


def _draw(rng, name, shape):
    x = rng.normal(size=shape)
    if name in ("keep", "mask"):
        return x > -0.5
    if name == "table":  # some entries lie outside the rows
        return rng.integers(-2, 7, shape, np.int32)
    if name == "side_jacobian":  # runs of zeros at both ends, as padding leaves them
        place = np.arange(shape[-1]) / shape[-1] - np.linspace(-0.3, 1.3, shape[-3])[:, None, None]
        return x * (abs(place) < 0.25)
    if name == "gram":
        return x + x.swapaxes(-1, -2)
    if name == "sizes":  # in a few classes, none near the border of its own
        return 32.0 ** rng.integers(0, 3, shape) * rng.uniform(1, 1.5, shape)
    if name == "probabilities":
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    if name == "matrix":  # well conditioned, but only with pivoting
        return np.linalg.qr(x)[0] * rng.uniform(0.5, 2, shape[:-1])[..., None] * rng.choice([-1, 1])
    return x


def operands(case, dtype, batch=(), shared=()):
    """The op and its operands, each with the leading axes `batch` unless it is named in `shared`."""
    op, sizes, optional = CASES[case] if isinstance(case, str) else case
    rng = np.random.default_rng(0)
    arrays = {}
    for word in [*op.operands[: _REQUIRED[op]], *optional.split()]:
        name, _, collapsed = word.partition(":")
        shape = tuple(1 if axis in ("1", collapsed) else sizes[axis] for axis in AXES[op][name])
        x = _draw(rng, name, shape if name in shared else batch + shape)
        if op in (rotation, elimination) and name != "sizes":  # well conditioned
            x = _draw(rng, "matrix", x.shape)
            x = x @ x.mT if name == "gram" else x
        arrays[name] = x.astype(dtype) if x.dtype.kind == "f" else x
    return op, arrays


def mapped(fn, arrays, rank=0, shared=()):
    """fn(**arrays), under `rank` vmaps and jit."""
    call = lambda named: fn(**named)
    for _ in range(rank):
        call = jax.vmap(call, in_axes=({name: None if name in shared else 0 for name in arrays},))
    return jax.jit(call)


def reference(op, arrays, rank=0, shared=()):
    """In float64."""
    wide = {name: jnp.asarray(x, jnp.float64) if x.dtype.kind == "f" else x for name, x in arrays.items()}
    return mapped(op.reference, wide, rank, shared)(wide)


def assert_agree(actual, expected, dtype):
    tolerance = 200 * np.finfo(dtype).eps
    for a, b in zip(actual, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, dtype)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * max(1, np.abs(b).max()))
