"""Every family of primitives on sparse, curved input. Each function takes a 4 x 3 array."""

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

import flaxlap
from flaxlap._src.ir import families
from tests.oracle import assert_close, assert_matches_oracle, curved, indefinite, nested_autodiff, normal

X = normal(0, 4, 3)


def unit(x):
    return 0.5 + 0.3 * jnp.sin(x)


ARITY = dict.fromkeys(["atan2", "atan2pi", "div", "pow", "max", "min", "rem"], 2)
ARITY |= dict.fromkeys(["fma", "fmuladd", "clamp"], 3)
SPECIAL = {
    "acosh": lambda x: lax.acosh(1 + x),
    "igamma": lambda x: lax.igamma(jnp.full_like(x, 1.5), x),
    "igammac": lambda x: lax.igammac(jnp.full_like(x, 1.5), x),
    "integer_pow": lambda x: x**3 + x**-2 + x**0 + x**1,
    "polygamma": lambda x: lax.polygamma(jnp.ones_like(x), x),
    "polynomial": lambda x: jnp.polyval(jnp.array([1.0, -2, 3]), x) + jnp.polyval(x[0], x),
    "regularized_incomplete_beta": lambda x: special.betainc(2.0, 3.0, x),
    "one_minus_square": jnp.arctanh,
}


def test_elementwise_primitives():
    def everything(x):
        a, b, c = unit(x), unit(x[::-1] * x), unit(x[:, :1] + x)
        out = {name: fn(a) for name, fn in SPECIAL.items()}
        for name in sorted((families.CURVED | families.KINKED) - set(SPECIAL)):
            if fn := getattr(lax, name, None):
                arity = ARITY.get(name, 1)
                out[name] = fn(*(a, b, c)[:arity])
                if arity > 1:
                    out[f"{name} of one base"] = fn(*(a, a * a, 1 - a)[:arity])
                    out[f"{name} with a constant"] = fn(jnp.full_like(a, 0.4), *(b, c)[: arity - 1])
        return out

    assert_matches_oracle(everything, X)


def as_complex(x):
    return lax.complex(x, jnp.sin(x[::-1]))


ROWS, COLUMNS = np.array([3, 0, 0, 2, -1]), np.array([2, 1, 1, 0, 0])
IMAGE = ("NHWC", "HWIO", "NHWC")
CASES = {
    "activations": lambda x: [
        act(x)
        for act in (jax.nn.relu6, jax.nn.celu, jax.nn.selu, jax.nn.mish, jax.nn.leaky_relu, jax.nn.hard_swish)
    ],
    "special": lambda x: [
        special.logit(unit(x)),
        special.log_ndtr(x),
        special.xlogy(x, unit(x[::-1])),
        jnp.sinc(x),
    ],
    "two_argument_custom_jvp": lambda x: [
        jnp.logaddexp(x, x[::-1]),
        jnp.logaddexp(x, x[0]),
        jnp.hypot(x, 2 * x),
    ],
    "flat": lambda x: x * (jnp.floor(x) + jnp.round(x) + jnp.sign(x) + jnp.ceil(x) + x.astype(int)),
    "select": lambda x: [
        lax.select_n(jnp.arange(12).reshape(4, 3) % 3, x, x[::-1] ** 2, jnp.ones_like(x)),
        jnp.where(x[0, 0] > 0, x, 2 * x) * jnp.triu(x),
    ],
    "reductions": lambda x: [
        op(x, axis) for op in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.var) for axis in (0, 1, None)
    ],
    "product_with_a_zero": lambda x: jnp.prod(x - lax.stop_gradient(x) * np.eye(4, 3), 1),
    "variadic_reduce": lambda x: lax.reduce(x, 0.0, lambda a, b: a + b + a * b, [0]),
    "softmax": lambda x: [jax.nn.softmax(x), jax.nn.log_softmax(x, 0), jax.nn.logsumexp(x, 1, where=X > -1)],
    "cumulative": lambda x: [
        op(x, axis, reverse)
        for op in (lax.cumsum, lax.cummax, lax.cummin)
        for axis, reverse in ((0, True), (1, False))
    ],
    "cumulative_curved": lambda x: [lax.cumprod(x, 1), lax.cumlogsumexp(x, 1, reverse=True)],
    "sort": lambda x: [
        jnp.sort(x, 0),
        jnp.median(x, 1),
        lax.top_k(x, 2)[0],
        *lax.sort((x, x[::-1] ** 2), num_keys=1),
    ],
    "reshape": lambda x: [
        x.reshape(2, 6),
        x.reshape(3, 4) * x.T,
        lax.reshape(x, (6, 2), (1, 0)),
        x[None, :, None],
    ],
    "tile_and_repeat": lambda x: [
        jnp.tile(x, (2, 2)),
        jnp.tile(x[:1], (3, 1)),
        jnp.repeat(x, 2, 1),
        jnp.roll(x, 1),
    ],
    "stack": lambda x: [
        jnp.stack([x, jnp.ones_like(x), x[::-1]], 1),
        jnp.unstack(x, axis=1),
        jnp.split(x, [0, 3]),
    ],
    "concatenate_into_product": lambda x: jnp.tanh(
        jnp.concatenate([x, jnp.ones((4, 2)), jnp.broadcast_to(x.sum(0), (4, 3)), x[::-1, :1]], 1)
        @ normal(1, 9, 8)
    ),
    "pad": lambda x: [
        lax.pad(x, x[0, 0], [(1, -1, 1), (-1, 2, 0)]),
        lax.pad(x.sum(1), 2.0, [(2, 0, 2)]),
        lax.pad(jnp.ones(2), x[1, 1], [(1, 1, 0)]),
        *(jnp.pad(x, 2, mode) for mode in ("wrap", "reflect", "edge")),
    ],
    "gather": lambda x: [
        x[ROWS],
        x[ROWS, COLUMNS],
        x[jnp.arange(4)[::-1], 1:],
        x.at[np.array([1, 9])].get(mode="fill", fill_value=7.0),
        jnp.take_along_axis(x, np.array([[2], [0], [1], [1]]), 1),
        (x * x.sum())[:, COLUMNS],
        jnp.diagonal(x),
    ],
    "gather_at_run_time": lambda x: [
        x[jnp.argsort(x[:, 0])],
        jnp.take_along_axis(x, jnp.argsort(x, 1), 1),
        x.at[jnp.argmax(x[0]) + jnp.array([0, 9])].get(mode="fill", fill_value=7.0),
    ],
    "scatter": lambda x: (
        [getattr(x.at[ROWS], op)(x[ROWS[::-1]] ** 2) for op in ("add", "subtract", "min", "max")]
        + [
            x.at[np.array([2, 0])].multiply(x[:2] ** 2, unique_indices=True),
            x.at[np.array([1, 7]), 1:].set(x[2:, :2], mode="drop"),
            x.at[np.array([1, 7])].add(x[2:], mode="clip"),
            jnp.zeros((4, 3)).at[ROWS, COLUMNS].add(x.ravel()[:5]),
            jax.vmap(lambda row, i: row.at[i].set(row.prod()))(x, COLUMNS[:4]),
        ]
    ),
    "scatter_at_run_time": lambda x: [
        x.at[jnp.argmax(x[0])].set(x[0] ** 2),
        jax.ops.segment_max(x, jnp.argsort(x[:, 0]) % 2, 2),
    ],
    "dynamic_slices": lambda x: [
        lax.dynamic_slice(x, (jnp.int32(3), jnp.int32(1)), (2, 2)),
        lax.dynamic_update_slice(x, x[:2, :2] ** 2, (9, 0)),
        lax.dynamic_update_slice(x, x[:1] ** 2, (jnp.argmax(x[0]), 0)),
    ],
    "products": lambda x: [
        x @ x.T,
        x.T @ x,
        jnp.outer(x[0], x[:, 1]),
        x[0] @ x[1],
        normal(1, 5, 4) @ x,
        x @ x[0],
    ],
    "batched_products": lambda x: [
        jnp.einsum("ia,ib->iab", x, x[::-1]),
        jnp.einsum("ia,iab->ib", x, normal(1, 4, 3, 5)),
        jnp.einsum("ia,abc->cib", x, normal(2, 3, 2, 4)),
        jnp.einsum("ia,iab->b", x, normal(3, 4, 3, 2)),
        jnp.einsum("ijk,ikl->ijl", x[:, :, None] * x[:, None], jnp.sin(x[:, :, None] - x[::-1, None])),
    ],
    "three_factors": lambda x: [
        jnp.einsum("jkl,mk,ml->mj", normal(1, 5, 3, 3), x[:2], x[2:]),
        jnp.einsum("mjl,ml->jm", jnp.einsum("mk,jkl->mjl", x, normal(2, 2, 3, 3)), x[::-1]),
        jnp.einsum("mkl,kl->m", jnp.einsum("mk,ml->mkl", x, x), x[:3]),
    ],
    "convolution": lambda x: [
        lax.conv_general_dilated(
            x[None, :, :, None], normal(1, 2, 2, 1, 3), (2, 1), "SAME", None, (1, 2), IMAGE
        ),
        lax.conv_general_dilated(x[:, None], normal(2, 2, 1, 2), (1,), [(1, 2)], (2,)),
        lax.conv_general_dilated(x.T[None], normal(3, 6, 1, 2), (1,), "VALID", feature_group_count=3),
        lax.conv_general_dilated(x[:, None], x[:2, None, :2], (1,), "SAME"),
        lax.conv_general_dilated(normal(4, 1, 1, 5), x[:2, None], (1,), "SAME"),
    ],
    "pooling": lambda x: (
        [
            lax.reduce_window(x, start, op, (2, 1), (1, 1), "SAME")
            for start, op in ((0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min))
        ]
        + [lax.reduce_window(x, 0.0, lax.add, (2, 2), (2, 1), [(1, 0), (0, 1)], (1, 2), (2, 1))]
    ),
    "gradient_of_pooling": jax.grad(
        lambda x: jnp.sin(lax.reduce_window(x, -np.inf, lax.max, (2, 1), (1, 1), "SAME")).sum()
    ),
    "fft": lambda x: [
        jnp.fft.fft(x),
        jnp.fft.irfft(jnp.fft.rfft(x, axis=0) ** 2, axis=0),
        jnp.abs(jnp.fft.fft2(x)),
    ],
    "holomorphic": lambda x: [
        fn(as_complex(x))
        for fn in (jnp.exp, jnp.log, jnp.sqrt, jnp.tanh, lambda z: z**z, lambda z: z / z[::-1])
    ],
    "not_holomorphic": lambda x: [
        fn(as_complex(x)) for fn in (jnp.abs, jnp.angle, lambda z: z @ z.conj().T, jnp.linalg.norm, jnp.var)
    ],
    "complex_custom_jvp": lambda x: [
        jax.nn.logsumexp(as_complex(x), 1),
        jnp.logaddexp(as_complex(x), 1j * x),
    ],
    "empty": lambda x: [
        jnp.sin(x[:0]),
        x[:0].sum(0) + x,
        x[:, :0] @ x.T[:0],
        jnp.concatenate([x[:0], x]) ** 2,
        x[np.zeros(0, int)],
        jnp.cumsum(x[:, :0].reshape(0, 2), 0),
        jnp.pad(x[:0], 1),
    ],
    "placement": lambda x: [
        jax.device_put(x) ** 2,
        jnp.copy(x) ** 2,
        lax.optimization_barrier((x, x**2))[1],
        jax.ad_checkpoint.checkpoint_name(x, "x") ** 2,
    ],
    "random": lambda x: jnp.sin(x * jax.random.normal(jax.random.key(0), x.shape)),
    "derivatives_inside": lambda x: jax.grad(lambda y: jnp.tanh(y[ROWS] @ y.T).prod(0).sum())(x),
}


@pytest.mark.parametrize("name", CASES)
def test_family(name):
    assert_matches_oracle(lambda x: CASES[name](curved(x)), X, weights=indefinite(X))


LOCAL = {
    "convolution": lambda x: lax.conv_general_dilated(
        x[None, :, :, None], normal(1, 2, 1, 1, 3), (2, 1), "SAME", None, (3, 1), IMAGE
    ),
    "grouped_convolution": lambda x: lax.conv_general_dilated(
        x.T[None], normal(2, 4, 1, 2), (1,), [(2, -1)], (2,), feature_group_count=2
    ),
    "average": lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 1), (2, 1), [(1, 2), (0, 0)], (2, 1), (2, 1)),
    "maximum": lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 2), (1, 1), "SAME"),
    "tied_minimum": lambda x: lax.reduce_window(
        x - lax.stop_gradient(x), np.inf, lax.min, (2, 1), (1, 1), "VALID"
    ),
}


@pytest.mark.parametrize("name", LOCAL)
def test_windows_of_a_long_input(name):
    x = normal(0, 20, 2)
    assert_matches_oracle(lambda x: jnp.sin(LOCAL[name](curved(x))), x, weights=indefinite(x))


def test_empty_input():
    assert_matches_oracle(lambda p: jnp.sin(p["a"]).sum() + p["b"].sum(), {"a": X, "b": np.zeros((0, 2))})


@pytest.mark.parametrize("activation", [jnp.tanh, jax.nn.relu, jax.nn.softplus])
def test_masked_nan_stays_out(activation):
    """The distance of a particle to itself has NaN derivatives, which a later select discards."""

    def fn(r):
        distance = jnp.linalg.norm(r[:, None] - r[None], axis=-1, keepdims=True)
        hidden = activation(jnp.tanh(distance * normal(1, 8)) @ normal(2, 8, 8))
        return jnp.where(np.eye(4, dtype=bool)[..., None], 0, hidden).sum(1), jax.nn.relu(
            distance - 0.5
        ).sum()

    assert_matches_oracle(fn, X)


@pytest.mark.parametrize("features", [3, 8])
def test_masked_nan_stays_out_of_parameter_gradients(features):
    def gradient(transform):
        def fn(p, r):
            offsets = (r[:, None] - r[None]) @ normal(1, 3, features)
            unit = offsets / jnp.linalg.norm(offsets, axis=-1, keepdims=True)
            return jnp.tanh(p * jnp.where(np.eye(4, dtype=bool)[..., None], 0, unit) + 0.3).sum()

        return jax.jit(jax.grad(lambda p: transform(lambda r: fn(p, r), X).laplacian))(0.7)

    assert_close(gradient(lambda fn, x: flaxlap.forward_laplacian(fn)(x)), gradient(nested_autodiff))
