"""Steps from which the property test composes programs.

A step takes a NumPy generator, for its constants, and two arrays of any shape. All are tame enough that
a chain of them stays well conditioned.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import flaxlap

STEPS = {}


def step(fn):
    STEPS[fn.__name__] = fn
    return fn


def pick(rng, options):
    return options[rng.integers(len(options))]


def axis_of(rng, x):
    return int(rng.integers(x.ndim))


def fitted(y, shape):
    """`y`, repeated or cut to `shape`."""
    size = int(np.prod(shape))
    return y if y.shape == tuple(shape) else jnp.tile(y.ravel(), -(-size // y.size))[:size].reshape(shape)


def partner(rng, x, y):
    """`y` in a shape that broadcasts against `x`."""
    return fitted(y, [size if rng.random() < 0.7 else 1 for size in x.shape])


def matrices(x):
    rows = x.reshape(-1, x.shape[-1])
    size = min(4, max(2, len(rows)))
    return jnp.sin(
        fitted(rows, (size, rows.shape[1])) @ np.cos(np.arange(rows.shape[1] * size)).reshape(-1, size)
    )


@step
def unary(rng, x, y):
    smooth = [
        jnp.sin,
        jnp.tanh,
        jnp.arctan,
        jax.nn.silu,
        jax.nn.gelu,
        jax.nn.softplus,
        lambda v: jnp.sqrt(1 + v * v),
    ]
    return pick(
        rng,
        [
            *smooth,
            lambda v: jax.nn.relu(v - 0.1),
            lambda v: jnp.abs(v - 0.2),
            jax.nn.elu,
            lambda v: v / 3 - 1,
            lambda v: jnp.sin(v + 0.1) ** 3.0,
        ],
    )(x)


@step
def binary(rng, x, y):
    ops = [jnp.add, jnp.subtract, jnp.multiply, jnp.logaddexp, lambda a, b: a / (2 + jnp.sin(b))]
    ops += [lambda a, b: jnp.maximum(a, b + 0.1), lambda a, b: (2 + jnp.cos(a)) ** jnp.sin(b)]
    return pick(rng, ops)(x, partner(rng, x, y))


@step
def select(rng, x, y):
    mask = x > 0.123 if rng.random() < 0.5 else rng.random(x.shape) < 0.5
    return jnp.where(mask, x, pick(rng, [lambda: partner(rng, x, y), lambda: 0.5, lambda: jnp.cos(x)])())


@step
def pairs(rng, x, y):
    x = x.reshape(len(x), -1)
    return pick(rng, [jnp.subtract, jnp.multiply])(x[:, None], x[None])


@step
def reduce(rng, x, y):
    op = pick(
        rng,
        [
            jnp.sum,
            jnp.mean,
            jnp.max,
            jnp.min,
            jax.nn.logsumexp,
            lambda v, a, **k: jnp.prod(jnp.cos(v), a, **k),
        ],
    )
    return op(x, pick(rng, [axis_of(rng, x), axis_of(rng, x), None]), keepdims=bool(rng.integers(2)))


@step
def along_axis(rng, x, y):
    ops = [
        jnp.cumsum,
        lax.cummax,
        jnp.sort,
        jax.nn.softmax,
        jnp.flip,
        lambda v, a: jnp.cumprod(jnp.cos(v), a),
    ]
    return pick(rng, [*ops, lambda v, a: jnp.roll(v, 1, a), lambda v, a: jnp.repeat(v, 2, a)])(
        x, axis_of(rng, x)
    )


@step
def rearrange(rng, x, y):
    rows = pick(rng, [n for n in range(1, 7) if x.size % n == 0])
    return pick(
        rng,
        [
            lambda: x.transpose(rng.permutation(x.ndim)),
            lambda: x.reshape(rows, -1),
            lambda: jnp.broadcast_to(jnp.expand_dims(x, 0), (2, *x.shape)),
            lambda: jnp.tile(x, rng.integers(1, 3, x.ndim)),
            lambda: x[int(rng.integers(len(x))) :: int(rng.integers(1, 3))],
            lambda: jnp.split(x, [x.shape[-1] // 2], -1)[1],
        ],
    )()


@step
def join(rng, x, y):
    axis = axis_of(rng, x)
    if rng.random() < 0.3:
        return jnp.stack([x, fitted(y, x.shape)], axis)
    shape = [*x.shape[:axis], int(rng.integers(1, 3)), *x.shape[axis + 1 :]]
    other = jnp.broadcast_to(fitted(y, [pick(rng, [1, n, n]) for n in shape]), shape)
    return jnp.concatenate([other, x, np.ones(shape)][: rng.integers(2, 4)], axis)


@step
def pad(rng, x, y):
    config = [
        (int(rng.integers(2)), int(rng.integers(-(size > 1), 2)), int(rng.random() < 0.2)) for size in x.shape
    ]
    return lax.pad(x, pick(rng, [0.0, y.ravel()[0]]), config)


def positions(rng, y, size, count):
    return (
        rng.integers(size, size=count)
        if rng.random() < 0.7
        else (jnp.floor(5 * fitted(y, [count]) + 0.37) % size).astype(int)
    )


@step
def gather(rng, x, y):
    axis = axis_of(rng, x)
    where = positions(rng, y, x.shape[axis], 3)
    return jnp.take(x, where, axis) if rng.random() < 0.7 else lax.dynamic_slice_in_dim(x, where[0], 1, axis)


@step
def scatter(rng, x, y):
    kind = pick(rng, ["add", "add", "set", "max"])
    where = positions(rng, y, len(x), 1 if kind == "set" else 3)
    base = x if rng.random() < 0.7 else jnp.zeros_like(x)
    return getattr(base.at[where], kind)(fitted(y, (len(where), *x.shape[1:])) + 0.01)


@step
def dense(rng, x, y):
    out = x @ (rng.normal(size=(x.shape[-1], pick(rng, [1, 2, 3, 8]))) / 2)
    return pick(rng, [jnp.tanh, jax.nn.silu, lambda v: v])(out + 0.1)


@step
def contraction(rng, x, y):
    x = x.reshape(len(x), -1)
    n, f = x.shape
    forms = [
        ("if,jf->ij", (2, f)),
        ("if,ig->fg", (n, 2)),
        ("if,ifg->ig", (n, f, 3)),
        ("if,if->i", (n, f)),
        ("if,ig->ifg", (n, 2)),
    ]
    spec, shape = pick(rng, forms)
    return jnp.einsum(spec, x, fitted(y, shape) if rng.random() < 0.7 else rng.normal(size=shape)) / 2


@step
def merge(rng, x, y):
    return flaxlap.nn.merge(
        rng.normal(size=(2, 2, 2, 2)) / 2, fitted(x, (len(x), 2, 2)), fitted(y, (len(x), 2, 2))
    )


@step
def attention(rng, x, y):
    q, k = fitted(x, (len(x), 1, 2)), fitted(y, (2, 1, 2))
    return flaxlap.nn.attention(q, k, jnp.sin(k), fitted(y, (len(x), 2)) if rng.random() < 0.5 else None)


@step
def spelled_attention(rng, x, y):
    n, m, h, d = rng.integers(1, 4, 4)
    q, k, v = fitted(x, (n, h, d)), jnp.cos(fitted(y, (m, h, d))), fitted(jnp.sin(x), (m, h, 2))
    order = "".join(rng.permutation(list("hij")))
    scores = jnp.einsum(f"ihd,jhd->{order}", q, k)
    for _ in range(rng.integers(4)):
        changes = [lambda s: s / 2, lambda s: 1 - s, lambda s: partner(rng, s, y) - s, jnp.sin]
        scores = pick(rng, [*changes, lambda s: jnp.where(rng.random(s.shape) < 0.7, s, -3.0)])(scores)
    weights = jax.nn.softmax(scores, order.index(pick(rng, "jjjjih")))
    return jnp.einsum(f"{order},jhe->{pick(rng, ['ihe', 'hei'])}", weights, v)


@step
def norm(rng, x, y):
    """A layer or RMS norm in some spelling. Each part may be changed so that it is none."""
    h = jnp.sin(fitted(x, (pick(rng, [2, 8]), 8)) + rng.normal(size=8))
    axis, wrong = pick(rng, [1, 1, 0, (0, 1)]) if len(h) == 8 else 1, rng.integers(14)
    mean = lambda v, axis=axis: v.mean(axis, keepdims=True)
    centre = {0: mean(h, 0), 1: lax.stop_gradient(mean(h)), 2: 0.9 * mean(h)}.get(wrong, mean(h))
    c = h - centre if (centred := rng.random() < 0.6) else h
    spellings = [lambda: h.var(axis, keepdims=True), lambda: jnp.maximum(0, mean(h * h) - mean(h) ** 2)]
    variance = pick(rng, [lambda: mean(c**2), lambda: mean(c * c) / 3, *spellings * bool(centred)])()
    variance = {3: mean(c * c, 0), 4: variance.T if len(h) == 8 else variance}.get(wrong, variance)
    variance += {5: rng.random(8) + 0.1, 6: fitted(y, [1]) ** 2 + 0.1}.get(wrong, 0.1)
    gain = partner(rng, h, y) if wrong == 7 else pick(rng, [1.0, rng.normal(size=8)])
    out = pick(
        rng,
        [
            lambda: c * lax.rsqrt(variance) * gain,
            lambda: gain * c / jnp.sqrt(variance),
            lambda: (variance**-0.5 * gain) * c,
        ],
    )()
    return out + {8: variance, 9: jnp.cos(c)}.get(wrong, 0)


@step
def repack(rng, x, y):
    axis, parts = axis_of(rng, x), [x, fitted(y, x.shape), np.ones(x.shape)][: rng.integers(2, 4)]
    if rng.random() < 0.4:
        return x * pick(rng, jnp.unstack(jnp.stack(parts, axis), axis=axis))
    whole = jnp.concatenate(parts, axis)
    return pick(rng, jnp.split(whole, pick(rng, [len(parts), [rng.integers(1, whole.shape[axis])]]), axis))


@step
def residual_blocks(rng, x, y):
    h = jnp.sin(x.reshape(len(x), -1) @ rng.normal(size=(x.size // len(x), 8)))
    for _ in range(2):
        activation = pick(rng, [jnp.tanh, jax.nn.relu, lambda v: v, lambda v: v * partner(rng, v, y)])
        h = pick(rng, [jnp.add, jnp.subtract])(h, activation(h @ rng.normal(size=(8, 8)) / 3 + 0.1))
        h = pick(rng, [lambda v: v, lambda v: v / 2, lambda v: v * jnp.cos(v.mean(-1, keepdims=True))])(h)
    return h


@step
def narrow_layers(rng, x, y):
    h = x.ravel()
    for width in rng.integers(1, 4, 4):
        h = jnp.tanh(h @ rng.normal(size=(len(h), width)) / 2)
        h = h * partner(rng, h, y) if rng.random() < 0.15 else h
    return h


@step
def messages(rng, x, y):
    h = jnp.sin(x.reshape(len(x), -1) @ rng.normal(size=(x.size // len(x), 8)))
    source, target = rng.integers(len(h), size=(2, int(rng.integers(1, 7))))
    edges = jnp.concatenate([h[source], h[target], fitted(y, (len(source), 1))], -1)
    return jax.ops.segment_sum(jnp.tanh(edges @ rng.normal(size=(17, 8)) / 3), target, len(h))


@step
def neighbours(rng, x, y):
    """Messages along traced positions, which may repeat, be negative or be out of range."""
    count, mode = int(rng.integers(3, 9)), pick(rng, ["clip", "fill"])
    h = jnp.sin(fitted(x, (count, pick(rng, [1, 2]))))
    h = jnp.tanh(h @ rng.normal(size=(h.shape[1], pick(rng, [2, 8]))))
    traced = lambda *shape: (
        (
            positions(rng, y, 99, math.prod(shape)) + jnp.arange(math.prod(shape)) + (y.ravel()[0] > 0.1)
        ).reshape(shape)
        % (count + 2)
        - 1
    )
    take = lambda h, at: h.at[at].get(mode=mode, fill_value=0.3)
    if rng.random() < 0.5:
        return h + jnp.sin(take(h, traced(count, 2)) * h[:, None]).sum(1)
    to, source = traced(2, int(rng.integers(1, count + 3)))
    base = pick(rng, [h, jnp.zeros_like(h)])
    return base.at[to].add(jnp.sin(take(h, source) - pick(rng, [0, take(h, to)])), mode=mode)


@step
def window(rng, x, y):
    rows = x.reshape(1, 1, -1)
    if rng.random() < 0.5:
        kernel = fitted(y, (2, 1, 2)) if rng.random() < 0.3 else rng.normal(size=(2, 1, 2))
        return lax.conv(rows, kernel, (int(rng.integers(1, 3)),), "SAME")[0]
    return lax.reduce_window(
        rows, *pick(rng, [(0.0, lax.add), (-np.inf, lax.max)]), (1, 1, 2), (1, 1, 1), "SAME"
    )[0]


@step
def complex_numbers(rng, x, y):
    z = lax.complex(jnp.sin(x), jnp.cos(fitted(y, x.shape)))
    z = pick(rng, [jnp.exp, jnp.conj, jnp.fft.fft, lambda v: v * v.conj()[::-1], lambda v: jnp.log(3 + v)])(z)
    return pick(rng, [jnp.real, jnp.imag, lambda v: jnp.abs(v + 40) - 40, lambda v: jnp.angle(v + 40)])(z)


@step
def linear_algebra(rng, x, y):
    a = matrices(x)
    a += 5 * np.eye(len(a))
    return pick(
        rng,
        [
            lambda: jnp.linalg.slogdet(a)[1],
            lambda: jnp.linalg.slogdet(a.T * jnp.exp(0.1j * a))[0].imag,
            lambda: jnp.linalg.solve(a, fitted(y, [len(a)])),
            lambda: jnp.linalg.inv(a),
            lambda: jnp.linalg.cholesky(a @ a.T),
        ],
    )()


def units(rng, shape, largest=40):
    """Powers of two, which change no bit of a result that undoes them."""
    return 2.0 ** rng.integers(-largest, largest + 1, shape)


@step
def rescaled_function(rng, x, y):
    """A function of features in other units, which it undoes in its own way."""
    unit = units(rng, pick(rng, [(), x.shape[-1:]]))
    positive = lambda v: jnp.flip((2 + jnp.sin(jnp.flip(v))) * np.flip(np.broadcast_to(unit, x.shape)))
    a, b = positive(x), positive(fitted(y, x.shape)[::-1] + 1)
    return pick(
        rng,
        [
            lambda: jnp.sqrt(a * b) / unit,
            lambda: jnp.linalg.norm(jnp.stack([a, b]), axis=0) / unit,
            lambda: lax.rsqrt(a * a + b * b) * unit,
            lambda: jnp.log(a * b / unit / unit),
            lambda: jnp.log(a / unit) * (unit / a),
            lambda: a / b,
            lambda: jnp.arctan2(a, b),
            lambda: jnp.abs(lax.complex(a, b)) / unit,
            lambda: jnp.tanh(a / unit - 2),
            lambda: jnp.sin(a * b / unit**2),
            lambda: a**1.5 / unit**1.5,
        ],
    )()


@step
def rescaled_layers(rng, x, y):
    """A narrow layer whose features have unlike units, which the activation or the next layer undoes."""
    width = pick(rng, [2, 3, 8])
    unit, h = units(rng, width), jnp.sin(x.ravel())
    h = h @ (rng.normal(size=(len(h), width)) * unit / 2)
    kernel = rng.normal(size=(width, 8)) / 2
    h = jnp.tanh(h / unit) @ kernel if rng.random() < 0.5 else h @ (kernel / unit[:, None])
    return jnp.tanh(jnp.tanh(h) @ rng.normal(size=(8, 8)) / 3) @ rng.normal(size=(8, 2))


@step
def rescaled_groups(rng, x, y):
    """A determinant, a norm or attention, on operands in other units."""
    kind = rng.integers(3)
    if kind == 0:
        a = matrices(x)
        unit = units(rng, pick(rng, [(len(a), 1), (1, len(a))]))
        return jnp.linalg.slogdet((a + 5 * np.eye(len(a))) * unit)[1] - np.log(unit).sum()
    unit = units(rng, ())
    h = jnp.sin(fitted(x, (2, 8)) + rng.normal(size=8))
    if kind == 1:
        return jax.nn.standardize(h * unit, epsilon=0.1 * unit**2)
    return jax.nn.softmax((h * unit) @ (jnp.cos(fitted(y, (3, 8))) / unit).T / 3) @ h[:, :3].T


@step
def control_flow(rng, x, y):
    row = fitted(y, x.shape[1:])
    return pick(
        rng,
        [
            lambda: lax.scan(lambda h, r: (jnp.sin(h * r + 1), h + r), row, x, reverse=bool(rng.integers(2)))[
                1
            ],
            lambda: lax.while_loop(
                lambda c: c[0] < 2, lambda c: (c[0] + 1, jnp.cos(c[1] * x[c[0] % len(x)])), (0, row)
            )[1],
            lambda: lax.cond(y.ravel()[0] > 0.123, jnp.sin, lambda v: v * v[::-1], x),
            lambda: jax.checkpoint(lambda a, b: jnp.sin(a) * b)(x, row),
            lambda: x * lax.stop_gradient(row),
        ],
    )()


def program(steps):
    """`steps` holds (name, seed, first operand, second operand); operands count back from the last result."""

    def fn(x):
        pool = [x]
        for name, seed, first, second in steps:
            out = jnp.atleast_1d(
                STEPS[name](
                    np.random.default_rng(seed), pool[~(first % len(pool))], pool[~(second % len(pool))]
                )
            )
            out = out.reshape(-1, *out.shape[-2:]) if out.ndim > 3 else out
            pool.append(out[(slice(6),) * out.ndim] if out.size > 48 else out)
        return pool[-1], jnp.sin(pool[-2]).sum()

    return fn


def operators(rng, partials, highest=3):
    """A few sums of products of `partials` and of their sums, with coefficients that may be complex."""
    d = partials
    factor = lambda: pick(rng, d) + pick(rng, [0, 0, rng.normal() * pick(rng, d)])
    term = lambda: (
        pick(rng, [1, rng.normal(), 0.5j]) * math.prod(factor() for _ in range(rng.integers(highest + 1)))
    )
    return [sum(term() for _ in range(rng.integers(1, 4))) for _ in range(rng.integers(1, 4))]
