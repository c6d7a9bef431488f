"""Runs the changed regions of one model in isolation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.precision import Precision
from bnfold.graph.proto import NodeProto, copied
from bnfold.measuring.pairing.change import Change
from bnfold.measuring.pairing.diff import Diff
from bnfold.measuring.pairing.factors import Factors
from bnfold.runtime.engine import Engine, Values

# A function that returns the nodes to run in place of a step.
Edit = Callable[[Step], Sequence[NodeProto]]


class RegionRunner:
    """Runs one model's regions for several changes in one session.

    Each region reads the given values, and never another region's result, so that an error stays where it arises.
    """

    def __init__(self, diff: Diff, side: int, changes: Sequence[Change], edit: Edit | None = None) -> None:
        """Prepare the regions of the original if `side` is 0, or those of the second model if it is 1."""
        self._flow = diff.flows[side]
        self._rescaled = diff.pairing.rescaled if side else frozenset()
        regions = [change.regions[side] for change in changes]
        self.leaves = list(dict.fromkeys(name for region in regions for name in region.leaves))
        steps = sorted({step for region in regions for step in region.steps}, key=lambda step: step.position)
        if edit:
            steps = [Step(node, step.position) for step in steps for node in edit(step)]
        # One region's result may be another's input. It is renamed, so that the other region still reads the given
        # value.
        leaves = set(self.leaves)
        aliases = {name: f"{name} (computed)" for step in steps for name in step.outputs if name in leaves}
        self._wanted = {aliases.get(change.tensor, change.tensor): change.tensor for change in changes}
        self._steps = list(_with_outputs_renamed(steps, aliases))

    def run(
        self, engine: Engine, values: Values, factors: Mapping[str, Factors], precision: Precision, synthetic: bool
    ) -> Values:
        """Compute each changed tensor from its leaves' `values`. Values and results are at the original's scale."""

        def scaled(name: str, value: Any, inverse: bool) -> Any:
            return factors[name].applied(value, inverse) if name in self._rescaled and name in factors else value

        given = {name: scaled(name, values[name], False) for name in self.leaves}
        results = engine.evaluate(self._flow, self._steps, self._wanted, given, precision, synthetic)
        return {tensor: scaled(tensor, results[name], True) for name, tensor in self._wanted.items()}


def _with_outputs_renamed(steps: Sequence[Step], aliases: Mapping[str, str]) -> Iterator[Step]:
    for step in steps:
        if not aliases.keys().isdisjoint(step.outputs):
            step = Step(copied(step.proto), step.position)
            step.proto.output[:] = [aliases.get(name, name) for name in step.proto.output]
            step.outputs = [name for name in step.proto.output if name]
        yield step
