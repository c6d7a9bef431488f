"""Runs changed regions of one model, each on given values and never on another region's result."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bnfold.analysis.dataflow import Step
from bnfold.model.precision import Precision
from bnfold.model.proto import NodeProto
from bnfold.pairing.diff import Change, Diff
from bnfold.pairing.factors import Factors
from bnfold.runtime.engine import Engine, Values


class RegionRunner:
    def __init__(self, diff: Diff, side: int, changes: Sequence[Change], invert_ifs: bool = False) -> None:
        """`side` is 0 for the original, and 1 for the other model."""
        self._flow, self._rescaled = diff.flows[side], diff.pairing.rescaled if side else frozenset()
        regions = [(change.original, change.other)[side] for change in changes]
        self.leaves = list(dict.fromkeys(name for region in regions for name in region.leaves))
        steps = sorted({step for region in regions for step in region.steps}, key=lambda step: step.position)
        # One region's result may be another's leaf.
        leaves = set(self.leaves)
        aliases = {name: f"{name} (computed)" for step in steps for name in step.outputs if name in leaves}
        self._wanted = {aliases.get(change.tensor, change.tensor): change.tensor for change in changes}
        self._steps = [each for step in steps for each in _edited(step, aliases, invert_ifs and step.op == "If")]

    def run(
        self, engine: Engine, values: Values, factors: Mapping[str, Factors], precision: Precision, synthetic: bool
    ) -> Values:
        """Both the values and the results are at the original's scale."""

        def scaled(name: str, value: Any, inverse: bool) -> Any:
            return factors[name].applied(value, inverse) if name in self._rescaled and name in factors else value

        given = {name: scaled(name, values[name], False) for name in self.leaves}
        results = engine.evaluate(self._flow, self._steps, self._wanted, given, precision, synthetic)
        return {tensor: scaled(tensor, results[name], True) for name, tensor in self._wanted.items()}


def _edited(step: Step, aliases: Mapping[str, str], invert: bool) -> Iterator[Step]:
    if not invert and not any(name in aliases for name in step.outputs):
        yield step
        return
    proto = NodeProto()
    proto.CopyFrom(step.proto)
    proto.output[:] = [aliases.get(name, name) for name in step.proto.output]
    if invert:
        proto.input[0] = f"{step.outputs[0]} (inverted condition)"
        yield Step(NodeProto(op_type="Not", input=step.proto.input[:1], output=proto.input[:1]), step.position)
    yield Step(proto, step.position)
