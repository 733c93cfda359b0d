import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flaxlap


class Model(nnx.Module):
    def __init__(self, dtype=None):
        self.first, self.second = (nnx.Linear(n, 16, dtype=dtype, rngs=nnx.Rngs(0)) for n in (3, 16))

    def __call__(self, r):
        h = jnp.tanh(self.second(jnp.tanh(self.first(r))))
        jax.debug.callback(lambda _: pytest.fail("explain ran the function"), h)
        return h.sum()  # the line at which sparsity is lost


X = np.ones((10, 3), np.float32)


def test_rows():
    rows = flaxlap.explain(Model(), X).rows
    second = next(row for row in rows if row.path == "second")
    assert (second.rule, second.structure, second.width) == ("Linear rule", "sparse", 3)
    products = 2 * (3 + 2) * 10 * 16 * 16  # the slots, the value and the Laplacian
    assert products <= second.operations < 1.3 * products
    assert second.bytes >= 4 * 3 * 10 * 16
    assert [row.lost_sparsity is not None for row in rows] == [False] * (len(rows) - 1) + [True]
    line = Model.__call__.__code__.co_firstlineno + 3
    assert f"explain_test.py:{line}: `reduce_sum` sums" in rows[-1].lost_sparsity


@pytest.mark.needs_kernels
def test_kernel_column():
    def kernel(model, **options):
        return next(row.kernel for row in flaxlap.explain(model, X, **options).rows if row.path == "second")

    assert kernel(Model()) == "dense, product"
    assert kernel(Model(), kernels="xla") == "XLA"
    assert "XLA for dense (dtype bfloat16)" in kernel(Model(jnp.bfloat16))


def test_prints_as_text_and_html():
    explanation = flaxlap.explain(Model(), jax.ShapeDtypeStruct(X.shape, X.dtype))
    *table, note = str(explanation).splitlines()
    assert len({len(line) for line in table}) == 1 and note.startswith("Sparsity is lost at")
    assert explanation._repr_html_().count("<tr>") == len(explanation.rows) + 2


def test_rows_name_the_users_line_inside_jitted_functions():
    def fn(x):
        spread = jnp.var(x, axis=0)
        return jnp.tanh(jnp.var(x * spread, axis=0))

    lines = [int(row.source.rpartition("explain_test.py:")[2]) for row in flaxlap.explain(fn, X).rows]
    assert lines == [fn.__code__.co_firstlineno + 1, fn.__code__.co_firstlineno + 2]


def test_layers_of_plain_code_are_kept_apart():
    layer = lambda h: jnp.tanh(h @ np.ones((3, 3), np.float32))

    def fn(h):
        for _ in range(3):
            h = layer(h)
        with jax.named_scope("head"):
            return layer(h)

    assert [row.path for row in flaxlap.explain(fn, X).rows] == ["", "", "", "head"]


def test_plan_and_reasons_come_from_one_trace():
    traces = []

    def fn(x):
        traces.append(x)
        h = jnp.sin(x) @ np.ones((3, 8), np.float32)
        return jax.nn.standardize(x), jnp.tanh(jnp.cumsum(h, 0) @ np.ones((8, 8), np.float32)).T

    explanation = flaxlap.explain(fn, X)
    text = str(explanation)
    assert "dense(linear(dot_general), chain(tanh))" in explanation.rows[-1].plan and "chain(sin)" in text
    assert "no norm kernel: it is over fewer than 8 features" in text
    assert len(traces) == 1
