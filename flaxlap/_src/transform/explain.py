"""What the transform will do for a function, as a table."""

import contextlib
import dataclasses
import html
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from flaxlap._src import errors
from flaxlap._src.algebra import support
from flaxlap._src.algebra.jet import JetArray, is_jet
from flaxlap._src.interpret.registry import Call
from flaxlap._src.rules import families
from flaxlap._src.rules.marker import marker_p
from flaxlap._src.transform import arguments, laplacian
from flaxlap._src.transform import costs as _costs


@dataclasses.dataclass(frozen=True)
class Row:
    """One layer, or one source line outside the layers that have rules.

    Attributes:
        path: The layer's path in its model; empty for a source line.
        source: The user's file and line.
        rule: The layer's rule, or the primitive rules that ran.
        kernel: The native kernels used, and why XLA runs in place of any.
        structure: Of the result's Jacobian, such as "dense" or "dense + sparse".
        width: The derivatives carried for each element of the result.
        operations: Floating-point operations for one sample.
        bytes: Written for one sample, if XLA fuses nothing.
        lost_sparsity: Where and why a sparse Jacobian became dense here, or None.
    """

    path: str
    source: str
    rule: str = ""
    kernel: str = "XLA"
    structure: str = "constant"
    width: int = 0
    operations: int = 0
    bytes: int = 0
    lost_sparsity: str | None = None


def _short(count: float) -> str:
    for unit in ("", "k", "M", "G"):
        if count < 999.5:
            return f"{count:.3g}{unit}"
        count /= 1000
    return f"{count:.3g}T"


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as a table, in a terminal or a notebook. `rows` holds the data."""

    rows: tuple[Row, ...]

    def _cells(self) -> list[list[str]]:
        cells = [["layer or line", "rule", "kernel", "Jacobian", "width", "operations", "bytes"]]
        for row in self.rows:
            counts = [str(row.width), _short(row.operations), _short(row.bytes)]
            cells.append(
                [row.path or os.path.basename(row.source), row.rule, row.kernel, row.structure, *counts]
            )
        totals = sum(row.operations for row in self.rows), sum(row.bytes for row in self.rows)
        return [*cells, ["total", "", "", "", "", *map(_short, totals)]]

    def _notes(self) -> list[str]:
        return list(
            dict.fromkeys(f"Sparsity is lost {row.lost_sparsity}." for row in self.rows if row.lost_sparsity)
        )

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells)]
        lines = [
            "  ".join(
                cell.ljust(n) if i < 4 else cell.rjust(n) for i, (cell, n) in enumerate(zip(line, widths))
            )
            for line in cells
        ]
        rule = "-" * len(lines[0])
        return "\n".join([lines[0], rule, *lines[1:-1], rule, lines[-1], *self._notes()])

    def _repr_html_(self) -> str:
        def line(cells: list[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        head, *body = self._cells()
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        return f"<table>{line(head, 'th')}{''.join(line(cells, 'td') for cells in body)}</table>{notes}"


def _is_dense(jet: JetArray, inputs: int) -> bool:
    return bool(jet.jacobian.terms) and len(jet.jacobian.cover()) >= inputs


def _structure(jet: JetArray, inputs: int) -> str:
    def kind(index: support.Index) -> str:
        return "dense" if len(index) >= inputs else "partial" if support.is_uniform(index) else "sparse"

    return " + ".join(sorted({kind(term.index) for term in jet.jacobian.terms})) or "constant"


def _why_dense(call: Call, rule: str) -> str:
    name = call.primitive.name
    if (
        name in ("gather", "dynamic_slice", "dynamic_update_slice", *families.SCATTERS)
        and rule == "linear_map"
    ):
        return f"the positions of `{name}` are only known at run time"
    if name in ("dot_general", *families.REDUCTIONS, *families.SCATTERS):
        return f"`{name}` sums over elements that between them depend on every input"
    if name in families.POINTWISE:
        return f"the operands of `{name}` between them depend on every input"
    return f"`{name}` mixes elements that between them depend on every input"


class _Recorder:
    """Sorts the calls into rows. Looking at a Jacobian undoes its fusion, so costs need a pass without."""

    def __init__(self, looks: bool) -> None:
        self.rows: dict[tuple[str, str], Row] = {}
        self._looks = looks
        self._open: list[tuple[str, str]] = []
        self._credits: dict[Call, str] = {}

    @contextlib.contextmanager
    def scope(self, call: Call) -> Iterator[None]:
        source = errors.source_line(call.equation.source_info)
        mark = call.params["mark"] if call.primitive is marker_p else None
        path = (mark and (mark.path or call.context.path or mark.name)) or call.context.path
        key = (path, "") if path else ("", source)
        if not mark and self._open and self._open[-1][0]:
            key = self._open[-1]
        self.rows.setdefault(key, Row(key[0], source))
        self._open.append(key)
        with jax.named_scope(_costs.scope_name(list(self.rows).index(key))):
            yield
        self._open.pop()

    def credit(self, call: Call, name: str) -> None:
        self._credits[call] = name

    def saw(self, call: Call, rule: str, results: list[Any]) -> None:
        jets, key, inputs = [*filter(is_jet, results)], self._open[-1], call.context.metric.size
        if not self._looks:
            return
        row = self.rows[key]
        if call in self._credits:
            row = dataclasses.replace(row, rule=self._credits.pop(call))
        elif not row.path and rule != "inline":
            names = dict.fromkeys([*filter(None, row.rule.split(", ")), call.primitive.name])
            row = dataclasses.replace(row, rule=", ".join([*names][:3] + ["..."] * (len(names) > 3)))
        if jets:
            widest = max(jets, key=lambda jet: jet.jacobian.width)
            row = dataclasses.replace(row, structure=_structure(widest, inputs), width=widest.jacobian.width)
            newly = _is_dense(widest, inputs) and not any(_is_dense(x, inputs) for x in call.jets)
            looks_inside = call.primitive is marker_p or rule == "inline"
            if newly and not looks_inside and not row.lost_sparsity:
                row = dataclasses.replace(row, lost_sparsity=f"{call.where}: {_why_dense(call, rule)}")
        self.rows[key] = row


def explain(
    fn: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] = 0,
    weights: Any = None,
    has_aux: bool = False,
    kernels: str = "auto",
) -> Explanation:
    """Says what `forward_laplacian(fn, ...)(*args)` would do, without running it.

    Args:
        fn: As for `forward_laplacian`, like the options.
        args: For one sample. A `jax.ShapeDtypeStruct` may stand for any array.

    Returns:
        A table with a row for each layer that has a rule, and for each other source line. It gives the
        rule and kernel, the Jacobian's structure and width, the cost, and where sparsity is lost.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> from flax import nnx
        >>> model = nnx.Sequential(nnx.Linear(3, 8, rngs=nnx.Rngs(0)))
        >>> [(row.path, row.structure, row.width) for row in flaxlap.explain(model, jnp.ones((5, 3))).rows]
        [('layers/0', 'sparse', 3)]
    """
    arguments.check_options(fn, argnums, kernels)
    leaves, tree = jax.tree.flatten((args, weights), lambda x: isinstance(x, jax.ShapeDtypeStruct))
    abstract = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)}

    def traced(recorder: _Recorder) -> Any:
        def run(arrays: dict[int, jax.Array]) -> list[Any]:
            own = (
                tree.unflatten([arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
                if arrays
                else (args, weights)
            )
            options: dict[str, Any] = {"argnums": argnums, "has_aux": has_aux, "kernels": kernels}
            out = laplacian.evaluate(fn, own[0], {}, weights=own[1], observer=recorder, **options)
            return jax.tree.leaves(out[0] if has_aux else out)

        return jax.make_jaxpr(run)(abstract)

    described, priced = _Recorder(looks=True), _Recorder(looks=False)
    traced(described)
    costs = _costs.by_scope(traced(priced))
    cost_of = {key: costs[number] for number, key in enumerate(priced.rows)}
    rows = []
    for key, row in described.rows.items():
        cost = cost_of.get(key, _costs.Cost())
        kernel = ", ".join(sorted(cost.kernels)) or "XLA"
        rows.append(dataclasses.replace(row, kernel=kernel, operations=cost.operations, bytes=cost.bytes))
    return Explanation(tuple(row for row in rows if row.rule))
