"""The table that `explain` prints, and how it is made from the steps that the interpreter ran."""

import dataclasses
import html
import os
import textwrap
from collections.abc import Hashable, Sequence

from flaxlap._src import versions
from flaxlap._src.algebra import support
from flaxlap._src.algebra.support import Index
from flaxlap._src.interpret.context import Step
from flaxlap._src.ir import families
from flaxlap._src.ir.graph import Node
from flaxlap._src.transform import costs

_HEADER = ("layer and line", "rule", "kernel", "Jacobian", "width", "operations", "bytes", "plan")
_NUMERIC_COLUMNS = ("width", "operations", "bytes")


@dataclasses.dataclass(frozen=True)
class Row:
    """One layer, or one source line outside the layers that have rules.

    Attributes:
        path: The layer's path in its model, or the name scope of a source line.
        source: The user's file and line.
        rule: The layer's rule, or the primitive rules that ran.
        kernel: The native kernels used, and why XLA runs in place of any.
        structure: The structure of the result's Jacobian, such as "dense" or "dense + sparse". With
            positions that are found at run time it is "neighbours" or "edges".
        width: The derivatives carried for each element of the result; on edges, their average.
        operations: Floating-point operations for one sample.
        bytes: The bytes written for one sample, if XLA fuses nothing.
        lost_sparsity: Where and why a sparse Jacobian became dense here, or None.
        plan: The steps that ran, each group with its members in brackets.
        declined: The reason for each group that ran step by step instead of as one.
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


def _abbreviated(count: float) -> str:
    """Writes a count with three digits and a unit, such as 12.3M."""
    for unit in ("", "k", "M", "G"):
        if count < 999.5:
            return f"{count:.3g}{unit}"
        count /= 1000
    return f"{count:.3g}T"


def abridged(items: Sequence[str]) -> Sequence[str]:
    """Leaves out the middle of a long list."""
    return items if len(items) <= 20 else [*items[:10], "...", *items[-9:]]


def _cells_of_row(row: Row) -> list[str]:
    """Returns the text that a row has in each column of `_HEADER`."""
    first_source = row.source.split(", ")[0]
    place = f"{row.path} {os.path.basename(first_source)}".lstrip()
    plan = textwrap.shorten(" ".join(row.plan), 60)
    return [
        place,
        row.rule,
        row.kernel,
        row.structure,
        str(row.width),
        _abbreviated(row.operations),
        _abbreviated(row.bytes),
        "; ".join([plan, *row.declined]),
    ]


def _text_line(cells: Sequence[str], column_widths: Sequence[int]) -> str:
    padded = []
    for title, cell, width in zip(_HEADER, cells, column_widths):
        padded.append(cell.rjust(width) if title in _NUMERIC_COLUMNS else cell.ljust(width))
    return "  ".join(padded)


def _html_line(cells: Sequence[str], tag: str) -> str:
    tagged = "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)
    return f"<tr>{tagged}</tr>"


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The result of `explain`. It prints as a table, in a terminal or a notebook.

    Attributes:
        rows: The data of the table.
        carried: The derivatives that each jet carries, if `operators` were given.
        findings: For a residual under `one_pass`, a sentence on each pass, and on each call that is left to
            autodiff.
    """

    rows: tuple[Row, ...]
    carried: tuple[str, ...] = ()
    findings: tuple[str, ...] = ()

    def _table(self) -> list[list[str]]:
        """Returns the cells of the header, of each row, and of the totals."""
        table = [list(_HEADER)]
        for row in self.rows:
            table.append(_cells_of_row(row))
        total_operations = sum(row.operations for row in self.rows)
        total_bytes = sum(row.bytes for row in self.rows)
        table.append(["total", "", "", "", "", _abbreviated(total_operations), _abbreviated(total_bytes), ""])
        return table

    def _notes(self) -> list[str]:
        """Returns the sentences that follow the table."""
        notes = list(self.findings)
        if self.carried:
            notes.append(f"The pass carries {len(self.carried)} rows: {', '.join(abridged(self.carried))}.")
        for row in self.rows:
            note = f"Sparsity is lost {row.lost_sparsity}."
            if row.lost_sparsity and note not in notes:
                notes.append(note)
        return notes

    def __repr__(self) -> str:
        if self.findings and not self.rows:
            return "\n".join(self._notes())
        table = self._table()
        column_widths = [max(map(len, column)) for column in zip(*table)]
        header, *body, totals = [_text_line(cells, column_widths) for cells in table]
        divider = "-" * len(header)
        return "\n".join([header, divider, *body, divider, totals, *self._notes()])

    def _repr_html_(self) -> str:
        header_cells, *body_cells = self._table()
        header = _html_line(header_cells, "th")
        body = "".join(_html_line(cells, "td") for cells in body_cells)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        return f"<table>{header}{body}</table>{notes}"


def _is_dense(indices: list[Index], step: Step) -> bool:
    """Tells whether the terms with these indices together need a slot for every direction."""
    return bool(indices) and len(support.union(indices)) >= step.directions


def _width(indices: list[Index]) -> int:
    return sum(len(index) for index in indices)


def _structure_of_term(index: Index, step: Step) -> str:
    if support.has_aliases(index):
        return "neighbours"
    if len(index) >= step.directions:
        return "dense"
    if support.is_uniform(index):
        return "partial"
    return "sparse"


def _structure(indices: list[Index], step: Step) -> str:
    """Names the structure of a Jacobian whose terms have these indices."""
    kinds = {_structure_of_term(index, step) for index in indices}
    if step.on_edges:
        kinds.add("edges")
    return " + ".join(sorted(kinds)) or "constant"


def _why_dense(node: Node) -> str:
    """Says how a node makes a dense Jacobian from sparse ones."""
    name = node.source.equation.primitive.name
    if name in ("gather", *families.SCATTERS) and node.body is None and not node.operands[1].constant:
        return f"the positions of `{name}` are only known at run time, and may reach every input"
    if name in ("dot_general", *families.REDUCTIONS, *families.SCATTERS):
        return f"`{name}` sums over elements that between them depend on every input"
    if name in families.POINTWISE and node.body is None:
        return f"the operands of `{name}` between them depend on every input"
    return f"`{node.plain_name}` mixes elements that between them depend on every input"


def _lost_sparsity(steps: Sequence[Step]) -> str | None:
    """Says where and why the first of these steps that loses sparsity does so."""
    for step in steps:
        gives_dense = any(_is_dense(result, step) for result in step.results)
        if gives_dense and not any(_is_dense(operand, step) for operand in step.operands):
            return f"{step.node.source.where}: {_why_dense(step.node)}"
    return None


def _is_product(step: Step) -> bool:
    return step.node.source.equation.primitive.name == "dot_general" and not step.declined


def _steps_by_row(journal: Sequence[Step]) -> list[list[Step]]:
    """Sorts the steps into the rows of the table.

    All steps of a layer make one row. Outside layers, a row is a run of consecutive steps that have the same
    scope and call stack, and a second product starts a new row.
    """
    rows: list[list[Step]] = []
    row_of_layer: dict[str, list[Step]] = {}
    row: list[Step] = []
    place_of_row: Hashable = None  # This is None unless the previous step was outside all layers.
    for step in journal:
        source = step.node.source
        if source.layer:
            row = row_of_layer.setdefault(source.layer, [])
            place_of_row = None
        else:
            place = (source.scope, source.stack)
            is_second_product = _is_product(step) and any(_is_product(earlier) for earlier in row)
            if place != place_of_row or is_second_product:
                row = []
            place_of_row = place
        if not row:
            rows.append(row)
        row.append(step)
    return rows


def _primitive_names(node: Node) -> list[str]:
    """Returns the name of a node, or the names of all the primitives in a group."""
    if not node.body:
        return [node.plain_name]
    names = []
    for member in node.body.active:
        names += _primitive_names(member)
    return names


def _summary_of_primitives(steps: Sequence[Step]) -> str:
    """Lists the first three different primitives that the steps ran."""
    names = []
    for step in steps:
        names += _primitive_names(step.node)
    distinct = list(dict.fromkeys(names))
    if len(distinct) > 3:
        distinct = [*distinct[:3], "..."]
    return ", ".join(distinct)


def _reasons_for_declining(steps: Sequence[Step]) -> tuple[str, ...]:
    reasons = []
    for step in steps:
        if step.declined:
            reasons.append(f"no {step.node.plain_name} kernel: {step.declined}")
        if step.node.note:
            reasons.append(step.node.note)
    return tuple(reasons)


def _row(steps: Sequence[Step], cost_by_scope: dict[str, costs.Cost]) -> Row:
    """Sums up the steps of one row."""
    source = steps[0].node.source
    steps_that_ran = [step for step in steps if not step.declined]
    step_costs = [cost_by_scope[step.scope] for step in steps]
    kernels: set[str] = set()
    for cost in step_costs:
        kernels |= cost.kernels

    # The row shows the widest jet of the last step that gave any.
    steps_with_jets = [step for step in steps if step.results]
    last = steps_with_jets[-1] if steps_with_jets else steps[0]
    widest = max(last.results, key=_width, default=[])
    return Row(
        path=source.layer or source.scope,
        source=source.line,
        rule=source.rule or _summary_of_primitives(steps_that_ran),
        kernel=", ".join(sorted(kernels)) or "XLA",
        structure=_structure(widest, last),
        width=_width(widest) + last.on_edges,
        operations=sum(cost.operations for cost in step_costs),
        bytes=sum(cost.bytes for cost in step_costs),
        lost_sparsity=_lost_sparsity(steps),
        plan=tuple(repr(step.node) for step in steps_that_ran),
        declined=_reasons_for_declining(steps),
    )


def rows_of(journal: Sequence[Step], jaxpr: versions.Jaxpr) -> tuple[Row, ...]:
    """Makes the table from the steps that ran, and the jaxpr that they made."""
    cost_by_scope = costs.by_scope(jaxpr)
    return tuple(_row(steps, cost_by_scope) for steps in _steps_by_row(journal))
