"""Infers a tensor's type, shape and index range from the nodes that consume it."""

from dataclasses import dataclass, field

from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.analysis.operators import CONVOLUTIONS, KEEPS_CHANNELS, KEEPS_INDICES, KEEPS_SHAPE, RECURRENT
from bnfold.graph.proto import attribute

_LOOK_AHEAD = 8


@dataclass
class ExpectedShape:
    """What a tensor's consumers require of its element type, rank and dimensions."""

    elem_type: int = 0
    rank: int | None = None
    # The required size of each axis that has one. Axis -1 is the last.
    sizes: dict[int, int] = field(default_factory=dict)

    def size(self, axis: int, rank: int) -> int | None:
        return self.sizes.get(axis, self.sizes.get(axis - rank))


class Consumers:
    """Looks a few nodes downstream of a tensor, to see what they require of it."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow

    def shape(self, name: str) -> ExpectedShape:
        """The type and shape that the weights of the next layer require of a tensor."""
        expected = ExpectedShape()
        for step in self._downstream(name, KEEPS_CHANNELS):
            weights = self._flow.initializer_of(step.proto.input[1]) if len(step.proto.input) > 1 else None
            if weights is None or not weights.dims:
                continue
            dims = weights.dims
            op = step.proto.op_type.removeprefix("Fused")
            if op in CONVOLUTIONS and len(dims) > 2:
                channels = dims[1] * attribute(step.proto, "group", 1) if op == "Conv" else dims[0]
                return ExpectedShape(weights.data_type, len(dims), {1: channels})
            if op == "Gemm" and len(dims) == 2:
                axis = 1 - attribute(step.proto, "transA", 0)
                return ExpectedShape(weights.data_type, 2, {axis: dims[attribute(step.proto, "transB", 0)]})
            if op == "MatMul" and len(dims) > 1:
                return ExpectedShape(weights.data_type, None, {-1: dims[-2]})
            if op in ("BatchNormalization", "InstanceNormalization", "LayerNormalization"):
                expected = ExpectedShape(weights.data_type, None, {-1 if op == "LayerNormalization" else 1: dims[0]})
        return expected

    def index_limit(self, name: str) -> int | None:
        """The exclusive upper bound on this tensor's values, if Gathers use them as indices into constant tables.

        It is the smallest size of any such table along the gathered axis.
        """
        tables = [
            table.dims[attribute(step.proto, "axis", 0)]
            for step in self._downstream(name, KEEPS_INDICES)
            if step.op == "Gather"
            and (table := self._flow.initializer_of(step.proto.input[0])) is not None
            and table.dims
        ]
        return min(tables, default=None)

    def axis_that_grows(self, name: str) -> int | None:
        """The axis along which a Concat appends a computed tensor to this one, as in a key-value cache."""
        names = {
            name,
            *(step.outputs[0] for step in self._flow.consumers.get(name, ()) if step.op in ("Cast", "Identity")),
        }
        for step in (step for alias in sorted(names) for step in self._flow.consumers.get(alias, ())):
            if step.op == "Concat" and step.reads[0] in names and step.reads[-1] in self._flow.producers:
                return int(attribute(step.proto, "axis", 0))
        return None

    def has_time_first(self, name: str) -> bool:
        """Whether the tensor feeds a recurrent layer whose layout is [sequence, batch, ...]."""
        steps = self._downstream(name, KEEPS_CHANNELS | KEEPS_SHAPE | {"Gather", "MatMul"})
        return any(step.op in RECURRENT and not attribute(step.proto, "layout") for step in steps)

    def _downstream(self, name: str, passable: set[str]) -> list[Step]:
        """The consumers of a tensor, and those that follow through `passable` operators, up to a fixed depth."""
        found: list[Step] = []
        names = {name: None}
        for _ in range(_LOOK_AHEAD):
            steps = [step for alias in names for step in self._flow.consumers.get(alias, ())]
            names = {step.outputs[0]: None for step in steps if step.op in passable}
            found += steps
        return found
