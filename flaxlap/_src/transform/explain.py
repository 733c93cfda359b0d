"""What the transform will do for a function, as a table."""

import dataclasses
import html
import os
import textwrap
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax

from flaxlap._src import errors
from flaxlap._src.algebra import support
from flaxlap._src.algebra.support import Index
from flaxlap._src.interpret.context import Step
from flaxlap._src.ir import families
from flaxlap._src.ir.graph import Node
from flaxlap._src.transform import arguments, costs, laplacian
from flaxlap._src.transform.derivatives import Request
from flaxlap._src.transform.tracing import UserCall


@dataclasses.dataclass(frozen=True)
class Row:
    """One layer, or one source line outside the layers that have rules.

    Attributes:
        path: The layer's path in its model, or the name scope of a source line.
        source: The user's file and line.
        rule: The layer's rule, or the primitive rules that ran.
        kernel: The native kernels used, and why XLA runs in place of any.
        structure: Of the result's Jacobian, such as "dense" or "dense + sparse". With positions that are
            found at run time it is "neighbours" or "edges".
        width: The derivatives carried for each element of the result; on edges, their average.
        operations: Floating-point operations for one sample.
        bytes: Written for one sample, if XLA fuses nothing.
        lost_sparsity: Where and why a sparse Jacobian became dense here, or None.
        plan: The steps that ran, each group with its members in brackets.
        declined: Why each group that did not run as one did not.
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
    plan: tuple[str, ...] = ()
    declined: tuple[str, ...] = ()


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
    carried: tuple[str, ...] = ()  # with `operators`: the derivatives that each jet carries

    def _cells(self) -> list[list[str]]:
        cells = [["layer and line", "rule", "kernel", "Jacobian", "width", "operations", "bytes", "plan"]]
        for row in self.rows:
            counts = [str(row.width), _short(row.operations), _short(row.bytes)]
            place = f"{row.path} {os.path.basename(row.source.split(', ')[0])}".lstrip()
            cells.append(
                [
                    place,
                    row.rule,
                    row.kernel,
                    row.structure,
                    *counts,
                    "; ".join([textwrap.shorten(" ".join(row.plan), 60), *row.declined]),
                ]
            )
        totals = sum(row.operations for row in self.rows), sum(row.bytes for row in self.rows)
        return [*cells, ["total", "", "", "", "", *map(_short, totals), ""]]

    def _notes(self) -> list[str]:
        shown = self.carried if len(self.carried) <= 20 else [*self.carried[:10], "...", *self.carried[-9:]]
        carried = [f"The pass carries {len(self.carried)} rows: {', '.join(shown)}."] * bool(self.carried)
        return carried + [
            *dict.fromkeys(f"Sparsity is lost {row.lost_sparsity}." for row in self.rows if row.lost_sparsity)
        ]

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells)]
        lines = [
            "  ".join(
                cell.rjust(n) if 4 <= i < 7 else cell.ljust(n)
                for i, (cell, n) in enumerate(zip(line, widths))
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


def _is_dense(indices: list[Index], step: Step) -> bool:
    return bool(indices) and len(support.union(indices)) >= step.directions


def _structure(indices: list[Index], step: Step) -> str:
    def kind(index: Index) -> str:
        if support.has_aliases(index):
            return "neighbours"
        return (
            "dense" if len(index) >= step.directions else "partial" if support.is_uniform(index) else "sparse"
        )

    return " + ".join(sorted({*map(kind, indices), *(["edges"] if step.on_edges else [])})) or "constant"


def _why_dense(node: Node) -> str:
    name = node.source.equation.primitive.name
    if name in ("gather", *families.SCATTERS) and node.body is None and not node.operands[1].constant:
        return f"the positions of `{name}` are only known at run time, and may reach every input"
    if name in ("dot_general", *families.REDUCTIONS, *families.SCATTERS):
        return f"`{name}` sums over elements that between them depend on every input"
    if name in families.POINTWISE and node.body is None:
        return f"the operands of `{name}` between them depend on every input"
    return f"`{node.plain_name}` mixes elements that between them depend on every input"


def _rows_of_steps(journal: Sequence[Step]) -> Iterator[list[Step]]:
    """All steps of a layer make one row. So do neighbours with one call stack, up to the next product."""
    rows: dict[Hashable, list[Step]] = {}
    last: Hashable = None
    for step in journal:
        source = step.node.source
        place = source.layer or (source.scope, source.stack)
        is_product = lambda own: own.node.source.equation.primitive.name == "dot_general" and not own.declined
        if source.layer:
            last = place
        elif (
            not isinstance(last, tuple)
            or last[0] != place
            or (is_product(step) and any(map(is_product, rows[last])))
        ):
            last = place, len(rows)
        rows.setdefault(last, []).append(step)
    return iter(rows.values())


def _primitives(node: Node) -> list[str]:
    return (
        [name for step in node.body.active for name in _primitives(step)] if node.body else [node.plain_name]
    )


def _row(steps: Sequence[Step], cost_of: dict[str, costs.Cost]) -> Row:
    source, ran = steps[0].node.source, [step for step in steps if not step.declined]
    names = [*dict.fromkeys(name for step in ran for name in _primitives(step.node))]
    own, declined, lost = [cost_of[step.scope] for step in steps], [], []
    for step in steps:
        node = step.node
        declined += [f"no {node.plain_name} kernel: {step.declined}"] * bool(step.declined) + [
            node.note
        ] * bool(node.note)
        if any(_is_dense(y, step) for y in step.results) and not any(
            _is_dense(x, step) for x in step.operands
        ):
            lost.append(f"{node.source.where}: {_why_dense(node)}")
    last = next((step for step in reversed(steps) if step.results), steps[0])
    widest = max(last.results, key=lambda indices: sum(map(len, indices)), default=[])
    return Row(
        path=source.layer or source.scope,
        source=source.line,
        rule=source.rule or ", ".join(names[:3] + ["..."] * (len(names) > 3)),
        kernel=", ".join(sorted({name for cost in own for name in cost.kernels})) or "XLA",
        structure=_structure(widest, last),
        width=sum(map(len, widest)) + last.on_edges,
        operations=sum(cost.operations for cost in own),
        bytes=sum(cost.bytes for cost in own),
        lost_sparsity=next(iter(lost), None),
        plan=tuple(repr(step.node) for step in ran),
        declined=tuple(declined),
    )


def explain(
    fn: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] = 0,
    weights: Any = None,
    operators: Any = None,
    has_aux: bool = False,
    kernels: str = "auto",
) -> Explanation:
    """Says what `forward_laplacian(fn, ...)(*args)` would do, without running it.

    Args:
        fn: As for `forward_laplacian`, like the options.
        args: For one sample. A `jax.ShapeDtypeStruct` may stand for any array.
        operators: As for `derivatives`, to explain that in place of `forward_laplacian`.

    Returns:
        A table with a row for each layer that has a rule, and for each other source line. It gives the
        plan and kernel, the Jacobian's structure and width, the cost, and where sparsity is lost.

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

    if weights is not None and operators is not None:
        raise errors.ArgumentValueError(
            f"`explain` got both `weights` and `operators` at {errors.source_line()}. Give `weights` for "
            "`forward_laplacian`, or `operators` for `derivatives`."
        )
    request, journal = None if operators is None else Request(operators), list[Step]()

    def run(arrays: dict[int, jax.Array]) -> list[jax.Array]:
        own = tree.unflatten([arrays.get(i, x) for i, x in enumerate(leaves)]) if arrays else (args, weights)
        call = UserCall(fn, own[0], {}, argnums, has_aux, jax.default_backend())
        out = (
            request.evaluate(call, kernels, journal)
            if request
            else laplacian.evaluate(call, own[1], kernels, journal)
        )
        return jax.tree.leaves(out[0] if has_aux else out)

    cost_of = costs.by_scope(jax.make_jaxpr(run)(abstract))
    return Explanation(
        tuple(_row(steps, cost_of) for steps in _rows_of_steps(journal)), request.carried if request else ()
    )
