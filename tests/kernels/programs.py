"""Functions of (parameters, one sample) for the fused op, with the shapes of both."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def stacked_jet(p, x):
    """A tanh network on a value, its Jacobian and its Laplacian, as rows of one array."""
    rows = jnp.concatenate([x[None], jnp.eye(3, dtype=x.dtype), jnp.zeros_like(x)[None]])
    for kernel, bias in (p[0], p[1]), (p[2], p[3]):
        z = rows @ kernel
        y = jnp.tanh(z[0] + bias)
        first = 1 - y**2
        laplacian = first * z[4] - 2 * y * first * jnp.sum(z[1:4] ** 2, 0)
        rows = jnp.concatenate([y[None], first[None] * z[1:4], laplacian[None]])
    return rows @ p[4]


def gated(p, x):
    """Separate rows from nested jvp, Fourier features, a scaled kernel, and a matrix that is used twice."""

    def net(x):
        h = jnp.concatenate([jnp.cos(x @ p[0]), jnp.sin(x @ p[0])])
        u = jax.nn.silu(h @ (p[1] * p[2][None]))
        gate = jax.nn.sigmoid(p[1] @ u)
        return (gate * u + (1 - gate) * h) @ p[3]

    along = lambda f: lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1]
    return net(x), along(along(net))(x)


def activations(p, x):
    z = x @ p[0]
    smooth = jax.nn.softplus(z), jax.nn.gelu(z, approximate=False), jnp.sinh(z), jnp.arctan(z), 2**z
    return *smooth, jax.nn.relu(z), jax.nn.elu(z), jnp.clip(z, -0.3, 0.5), (1 + z**2) ** -3, jnp.abs(z) ** 1.5


def normalised(p, x):
    z = x @ p[0]
    z = jax.nn.standardize(z) * p[1][None]
    return jax.nn.softmax(z), z.sum(0), z.sum(), z.max(0)


def moved(p, x):
    z = jnp.einsum("kf,fhd->khd", x, p[0])
    padded = lax.pad(z, jnp.ones((), z.dtype), [(1, -1, 0), (0, 1, 1), (2, 0, 0)])
    return (
        z[::-1, :, 1::2].T,
        jnp.sin(padded),
        jnp.tile(z[0, 0], 2) * p[1][0],
        x,
        p[1],
        jnp.stack([z[0], z[1]], 1),
    )


def small_products(p, x):
    z = jnp.tanh(x @ p[0])
    return p[1] @ z, z @ z.T, jnp.einsum("gf,gfo->go", z, p[2])


def picked(p, x):
    z = jnp.tanh(x @ p[0])
    return jax.ops.segment_sum(z[np.array([2, 0, 2, 1])] ** 2, np.array([1, 3, 1, 0]), 4), z[
        0, np.array([5, 1])
    ]


def many_rows(p, x):
    first = jnp.cos(x @ p[0])
    return jnp.sum(((first[None] * p[0]) @ p[1]) ** 2, 0)


@jax.custom_jvp
def _straight_through(x):
    return jnp.sign(x)


_straight_through.defjvp(
    lambda xs, ts: (_straight_through(*xs), np.linspace(1, 2, 6, dtype=ts[0].dtype) * ts[0])
)


def surrogate(p, x):
    z = x @ p[0]
    return _straight_through(z) * lax.stop_gradient(z) * jnp.exp(z)


# function -> (the shapes of the parameters, the shape of a sample)
PROGRAMS = {
    stacked_jet: ([(3, 37), (37,), (37, 150), (150,), (150, 2)], (3,)),
    gated: ([(2, 35), (70, 70), (70,), (70,)], (2,)),
    activations: ([(5, 19)], (5,)),
    normalised: ([(7, 21), (21,)], (3, 7)),
    moved: ([(4, 3, 11), (2,)], (2, 4)),
    small_products: ([(4, 18), (3, 3), (3, 18, 5)], (3, 4)),
    picked: ([(4, 18)], (3, 4)),
    many_rows: ([(41, 17), (17, 64)], (41,)),
    surrogate: ([(17, 6)], (17,)),
}


def arrays(program, dtype, *batch):
    rng, (parameters, sample) = np.random.default_rng(0), PROGRAMS[program]
    draw = lambda shape, scale: jnp.asarray(scale * rng.normal(size=shape), dtype)
    return [draw(shape, shape[0] ** -0.5) for shape in parameters], draw(batch + sample, 1)
