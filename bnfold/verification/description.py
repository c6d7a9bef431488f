"""Describes the result of `verify`, for the terminal and the reports."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from bnfold.report.contents import (
    MOST_CALLOUTS,
    Cell,
    Description,
    Fact,
    Name,
    Names,
    Numeric,
    Plot,
    Point,
    Section,
    Series,
    Table,
    Tone,
)
from bnfold.verification.result import Comparison, VerifyResult
from bnfold.wording import counted, error_and_limit, error_in_words, listed, quoted, shape_lines

_HEADINGS: dict[str, tuple[str, Tone]] = {"ok": ("Verified", "good"), "mismatch": ("Mismatch", "bad")}
_ERROR_COLUMNS = ("Result", Numeric("Error"), Numeric("Allowed"))


def describe(result: VerifyResult, *, with_message: bool = True) -> Description:
    """Turn a result into the facts and sections that the terminal and the reports show.

    A command that shows a failure's message as its own error passes `with_message=False`, so that it appears once.
    """
    heading, tone = _HEADINGS.get(result.status, ("Unverified", "caution"))
    message = [result.message] if with_message and not (result.ok and result.changes) else []
    lines, verbose_lines = ([*message, *_lines(result, verbose)] for verbose in (False, True))
    return Description(
        f"{result.message}.",
        cause="" if result.ok else result.message,
        facts=[Fact(heading, lines, tone, verbose_lines), Fact("Assumed", result.assumed)],
        sections=partial(_sections, result),
        warnings=result.warnings,
        samples=result.samples,
        agreements=[tensor.passed for tensor in (*result.changes, *result.outputs)],
    )


def _lines(result: VerifyResult, verbose: bool) -> Iterator[str]:
    """The lines that summarize the changed tensors and the outputs. With `verbose`, each tensor gets a line too."""
    if result.unchecked:
        yield f"{counted(len(result.unchecked), 'changed tensor')} could not be checked"
    for noun, comparisons in (("changed tensor", result.changes), ("output", result.outputs)):
        if comparisons:
            failed = sum(not tensor.passed for tensor in comparisons)
            count = counted(len(comparisons), noun) + (f", {failed} too far apart" if failed else "")
            yield f"{count}, at worst: {error_in_words(max(comparisons, key=_severity))}"
        if verbose:
            yield from (f"  {tensor.op_type} `{tensor.node}`: {error_in_words(tensor)}" for tensor in comparisons)
    if verbose:
        yield from (f"unchecked `{change.node}`: {change.reason}" for change in result.unchecked)
        yield from shape_lines(result.input_shapes)


def _severity(tensor: Comparison) -> tuple[bool, float]:
    """A sort key that ranks any failure above any pass, and then ranks by the error relative to its limit."""
    error, limit = error_and_limit(tensor)
    return not tensor.passed, error / (limit or 1)


def _sections(result: VerifyResult) -> Iterator[Section]:
    """The report's sections: mismatched input and output declarations, changes, outputs and input shapes."""
    if result.interface:
        yield Section("The interface", result.interface)
    if result.unchecked:
        unchecked = [(Name(change.node), Name(change.tensor), change.reason) for change in result.unchecked]
        table = Table(("Node", "Tensor", "Reason"), unchecked)
        yield Section("Changed tensors that could not be checked", tables=[table])
    if nodes := _changed_nodes(result.changes):
        failures = sum(bool(node.failures) for node in nodes)
        columns = ("Node", "Operator", *_ERROR_COLUMNS, Numeric("Depth"), "Worst tensor")
        rows = [_row(node) for node in nodes]
        table = Table(columns, rows, markdown_rows=8, html_rows=8 if failures > 3 else 3, failed=range(failures))
        conclusion, plot = _plot(nodes)
        yield Section("Changed tensors", [conclusion], [table], plot)
    if outputs := sorted(result.outputs, key=_severity, reverse=True):
        rows = [(Name(output.tensor), *_result_cells(output)) for output in outputs]
        failures = sum(not output.passed for output in outputs)
        yield Section("Outputs", tables=[Table(("Output", *_ERROR_COLUMNS), rows, failed=range(failures))])
    if result.input_shapes:
        yield Section("Input shapes", shape_lines(result.input_shapes))


class _ChangedNode(NamedTuple):
    """A node and the changed tensors that are attributed to it. In a DenseNet, one Conv can have dozens."""

    # Its position among the changed nodes, in topological order.
    depth: int
    # The worst tensor comes first.
    tensors: Sequence[Comparison]

    @property
    def worst(self) -> Comparison:
        return self.tensors[0]

    @property
    def failures(self) -> int:
        return sum(not tensor.passed for tensor in self.tensors)


def _changed_nodes(changes: Sequence[Comparison]) -> list[_ChangedNode]:
    """Group the changes by node, and sort the nodes for a report.

    Failing nodes come first, in topological order, since the earliest may cause the other failures. The rest follow,
    with those nearest to their limit first.
    """
    by_node: dict[tuple[str, str], list[Comparison]] = defaultdict(list)
    for change in changes:
        by_node[change.layer, change.node].append(change)
    nodes = [
        _ChangedNode(depth, sorted(tensors, key=_severity, reverse=True))
        for depth, tensors in enumerate(by_node.values())
    ]
    agreeing = sorted(
        (node for node in nodes if not node.failures), key=lambda node: _severity(node.worst), reverse=True
    )
    return [*(node for node in nodes if node.failures), *agreeing]


def _row(node: _ChangedNode) -> Sequence[Cell]:
    worst, tensors = node.worst, Names(change.tensor for change in node.tensors)
    return Name(worst.node), Name(worst.op_type), *_result_cells(worst), str(node.depth), tensors


def _result_cells(tensor: Comparison) -> tuple[str, str, str]:
    """The Result, Error and Allowed cells of a tensor's table row."""
    error, allowed = error_and_limit(tensor)
    verdict = "agrees" if tensor.passed else "differs"
    where = "" if tensor.passed or tensor.channel is None else f" in channel {tensor.channel}"
    note = f"; {tensor.note}" if tensor.note else ""
    return f"{verdict}{where}{note}", f"{error:.1e}", f"{allowed:.1e}"


def _plot(nodes: Sequence[_ChangedNode]) -> tuple[str, Plot]:
    """Return a one-sentence conclusion, and a plot of each node's error and limit. `nodes` has the worst first."""
    failed = [node for node in nodes if node.failures]
    named = (failed or nodes)[:MOST_CALLOUTS]
    limits, agreeing, differing = list[Point](), list[Point](), list[Point]()
    for node in nodes:
        worst = node.worst
        among = f", the worst of {len(node.tensors)}" if node.tensors[1:] else ""
        label = f"{worst.node} (tensor {worst.tensor}{among}): {error_in_words(worst)}"
        error, limit = error_and_limit(worst)
        limits.append(Point(node.depth, limit, label, node=worst.node))
        point = Point(node.depth, error, label, worst.node if node in named else "", worst.node)
        (differing if node.failures else agreeing).append(point)
    series = [
        Series("allowed", "faint", "dash", limits),
        Series("agrees", "plain", "dot", agreeing),
        Series("differs", "bad", "square", differing),
    ]
    plot = Plot("depth", "relative error", series, _with_exponent, is_logarithmic=True, above="inf, NaN")
    tensors = counted(sum(len(node.tensors) for node in nodes), "changed tensor")
    names = listed(quoted(node.worst.node for node in failed or named))
    if failures := sum(node.failures for node in failed):
        verb = "differs" if failures == 1 else "differ"
        return f"{failures} of {tensors} {verb}, because of {counted(len(failed), 'node')}: {names}", plot
    return f"none of {tensors} differs; nearest to the limit: {names}", plot


def _with_exponent(value: float) -> str:
    return f"{value:.1e}".replace(".0e", "e")
