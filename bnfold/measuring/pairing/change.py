"""Describes a change: a paired tensor that two models compute differently."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from bnfold.graph.analysis.dataflow import Region, Step
from bnfold.graph.analysis.operators import LAYERS
from bnfold.measuring.pairing.pairs import AS_COMPUTED

# Rounding errors add in quadrature, so after this many layers they are twice as large as after one.
_DEEP_LAYERS = 2**2


@dataclass(eq=False)
class Change:
    """A paired tensor, and the region of each model that computes it from the nearest other paired tensors."""

    tensor: str
    original: Region
    other: Region
    # The first layer in the second model's region after which no tensor was seen to agree with the original.
    suspect: Step | None = None
    # If both regions have the same operators in the same order, and only one step differs, this is its index.
    odd_step: int | None = None

    @property
    def regions(self) -> tuple[Region, Region]:
        return self.original, self.other

    @cached_property
    def leaves(self) -> list[str]:
        """The inputs of both regions."""
        return list(dict.fromkeys((*self.original.leaves, *self.other.leaves)))

    @cached_property
    def operators(self) -> set[str]:
        return {step.proto.op_type for region in self.regions for step in region.steps}

    @cached_property
    def layers(self) -> list[Step]:
        """The layers of the second model's region."""
        return layers_among(self.other.steps)

    @property
    def named_step(self) -> Step:
        """The second model's step that a report names for this change.

        In order of preference, that is the only step that differs, the only layer, the first layer after which no
        tensor agrees with the original, or the last step.
        """
        if self.odd_step is not None:
            return self.other.steps[self.odd_step]
        if len(self.layers) == 1:
            return self.layers[0]
        before_a_conversion = [step for step in self.other.steps if step.outputs[0].endswith(AS_COMPUTED)]
        return self.suspect or (before_a_conversion or self.other.steps)[-1]

    @property
    def named_in_original(self) -> Step:
        """The original's counterpart of `named_step`."""
        if self.odd_step is not None:
            return self.original.steps[self.odd_step]
        layers = layers_among(self.original.steps)
        if self.named_step in self.layers and len(layers) == len(self.layers):
            return layers[self.layers.index(self.named_step)]
        return self.original.steps[-1]

    @cached_property
    def is_deep(self) -> bool:
        """Whether the region has a loop, or so many layers that rounding errors accumulate as in a whole model."""
        has_loop = any(step.op in ("Loop", "Scan") for step in self.other.steps)
        return has_loop or layer_depths(self.other.steps)[self.tensor] >= _DEEP_LAYERS

    @property
    def channel_axis(self) -> int:
        """The axis of the tensor that most likely holds the channels."""
        return -1 if self.operators & {"MatMul", "LayerNormalization"} and "Conv" not in self.operators else 1


def layers_among(steps: Iterable[Step]) -> list[Step]:
    return [step for step in steps if step.proto.op_type in LAYERS]


def layer_depths(steps: Iterable[Step]) -> dict[str, int]:
    """For each output of these steps, the number of layers on the longest path to it within these steps."""
    depths: dict[str, int] = {}
    for step in steps:
        before = max((depths.get(name, 0) for name in step.reads), default=0)
        depths |= dict.fromkeys(step.outputs, before + (step.proto.op_type in LAYERS))
    return depths
