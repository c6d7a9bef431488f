"""Finds the changes: the paired tensors that two models compute differently."""

import copy
import hashlib
from collections.abc import Iterable, Mapping, Set
from itertools import zip_longest

import numpy as np

from bnfold.graph.analysis.dataflow import Dataflow, Step, paired_flows
from bnfold.graph.analysis.facts import ModelFacts, narrowest
from bnfold.graph.dtypes import Array
from bnfold.graph.model import Model
from bnfold.graph.proto import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    domain_of,
    stored_tensors,
    text,
)
from bnfold.measuring.pairing.change import Change
from bnfold.measuring.pairing.pairs import Pairing, pair_equal_names, with_original_names

_PLAIN_ATTRIBUTES = {
    AttributeProto.FLOAT,
    AttributeProto.INT,
    AttributeProto.STRING,
    AttributeProto.FLOATS,
    AttributeProto.INTS,
}


class Diff:
    """The paired tensors and the changes of two graphs: the models' main graphs, or one subgraph of each."""

    def __init__(
        self, flows: list[Dataflow], facts: list[ModelFacts], pairing: Pairing, written: Mapping[str, str]
    ) -> None:
        """Find the changes between two graphs that both call each paired tensor by the original's name.

        `written` maps each tensor that was renamed for this to its name in the second model's file.
        """
        self.flows = flows
        self.facts = facts
        self.pairing = pairing
        self.original, self.other = flows
        self.written_names = written
        self._opsets = [_opsets(flow) for flow in flows]
        self._equal_constants: set[str] = set()
        self._initializer_equality: dict[tuple[str, str], bool] = {}
        self._bodies: dict[Step, list[tuple[str, Diff]]] = {}
        paired = {*pairing.names, *self.other.outputs}
        self.shared = paired & self.original.producers.keys() & self.other.producers.keys()
        for name, step in self.other.static.items():
            if name in self.original.static and self._same_step(self.original.static[name], step, name):
                self._equal_constants.add(name)
        self.changes = self._changes({})

    @classmethod
    def of(cls, original: Model, other: Model, pairing: Pairing) -> "Diff":
        """Compare the main graphs of two models, under a pairing of their tensors."""
        renamed, written = with_original_names(other, pairing)
        models = [original, renamed]
        flows = paired_flows(models, [model.proto.graph for model in models])
        return cls(flows, [ModelFacts(model) for model in models], pairing, written)

    def without(self, names: Set[str]) -> "Diff":
        """A copy with these tensors unpaired. A region that reads one grows to include the steps that compute it."""
        smaller = copy.copy(self)
        smaller.pairing = self.pairing.without(names)
        smaller.shared = self.shared - names
        unaffected = {change.tensor: change for change in self.changes if names.isdisjoint(change.leaves)}
        smaller.changes = smaller._changes(unaffected)
        return smaller

    @property
    def weight_bytes(self) -> int:
        """The file size of the larger model. The limits on time and memory grow with it."""
        return max(flow.model.file_bytes for flow in self.flows)

    def change_at(self, name: str) -> Change:
        """The two regions of a paired tensor, whether they differ or not."""
        change = Change(name, self.original.region([name], self.shared), self.other.region([name], self.shared))
        if (cleared := self.pairing.cleared) is not None:
            suspects = (layer for layer in change.layers if self.written(layer.outputs[0]) not in cleared)
            change.suspect = next(suspects, None)
        return change

    def _with_odd_step(self, change: Change) -> Change:
        """If both regions have the same operators, and one step alone has other attributes or constants, record it.

        Its index is stored in `change.odd_step`.
        """
        old, new = change.original.steps, change.other.steps
        if len(new) > 1 and [step.op for step in old] == [step.op for step in new]:
            odd = [at for at, pair in enumerate(zip(old, new, strict=True)) if not self._same_settings(*pair)]
            change.odd_step = odd[0] if len(odd) == 1 else None
        return change

    def _same_settings(self, old: Step, new: Step) -> bool:
        """Whether two steps have the same attributes and stored constants, whatever tensors they read."""
        pairs = zip_longest(old.reads, new.reads, fillvalue="")
        stored = (pair for pair in pairs if pair[0] in self.original.stored or pair[1] in self.other.stored)
        return all(self._same_tensor(*pair) for pair in stored) and self._same_definition(old, new)

    def _same_definition(self, old: Step, new: Step) -> bool:
        return _definition(self.original, old.proto) == _definition(self.other, new.proto)

    def written(self, name: str) -> str:
        """The name that one of the second model's tensors has in its file."""
        return text(self.written_names.get(name, name))

    def label(self, step: Step) -> str:
        """The name of one of the second model's nodes, or else that of its first output."""
        return text(step.proto.name) or self.written(step.outputs[0])

    def narrowest_type(self, name: str) -> int | None:
        """The least precise float type that either model uses on the way to a tensor."""
        first = self.facts[0].narrowest_type(self.original, name)
        second = self.facts[1].narrowest_type(self.other, name)
        return first if first == second else narrowest((first, second))

    def bodies(self, change: Change) -> list[tuple[str, "Diff"]]:
        """Compare the subgraphs of an If, Loop or Scan that differs in nothing else. Empty for any other change.

        Each entry is an attribute's name, such as `then_branch`, and the Diff of the two subgraphs in it.
        """
        old, new = change.original.steps[-1], change.other.steps[-1]
        if not self._differ_only_in_subgraphs(old, new):
            return []
        if new not in self._bodies:
            models = [flow.model for flow in self.flows]
            self._bodies[new] = []
            old_graphs, new_graphs = _subgraphs_by_attribute(old), _subgraphs_by_attribute(new)
            for name in sorted(old_graphs, reverse=True):  # puts `then_branch` before `else_branch`
                graphs = old_graphs[name], new_graphs[name]
                body = Diff(paired_flows(models, graphs, self.flows), self.facts, pair_equal_names(*graphs), {})
                self._bodies[new].append((name, body))
        return self._bodies[new]

    def _changes(self, known: Mapping[str, Change]) -> list[Change]:
        """List the changes in the second model's topological order, reusing those that are `known`."""
        return [
            known.get(name) or self._with_odd_step(self.change_at(name))
            for step in self.other.steps
            for name in step.outputs
            if name in self.shared and not self._same_step(self.original.producers[name], step, name)
        ]

    def _same_step(self, old: Step, new: Step, name: str) -> bool:
        """Whether two steps are certain to give the same value for the output `name`."""
        return (
            self._same_wiring(old, new)
            and list(old.proto.output).index(name) == list(new.proto.output).index(name)
            and all(self._same_tensor(*pair) for pair in zip_longest(old.reads, new.reads, fillvalue=""))
            and self._same_definition(old, new)
        )

    def _same_wiring(self, old: Step, new: Step) -> bool:
        """Whether two steps have the same operator, opset version, inputs and number of outputs.

        False if equalization rescaled any of their inputs or outputs.
        """
        # A domain that one model doesn't import matches any version.
        versions = {opsets.get(domain_of(old.proto.domain)) for opsets in self._opsets} - {None}
        return (
            old.op == new.op
            and len(old.outputs) == len(new.outputs)
            and len(versions) < 2
            and self.pairing.rescaled.isdisjoint((*new.reads, *new.outputs))
            and all(self._same_tensor(*pair) for pair in zip_longest(old.proto.input, new.proto.input, fillvalue=""))
        )

    def _same_tensor(self, old: str, new: str) -> bool:
        """Whether two tensors are equal constants, the same paired tensor, or the same input."""
        original, other = self.flows
        if old in original.stored and new in other.stored:
            if (old, new) not in self._initializer_equality:
                self._initializer_equality[old, new] = _same_values(
                    original, original.stored[old], other, other.stored[new]
                )
            return self._initializer_equality[old, new]
        if old in original.sparse and new in other.sparse:
            return original.sparse[old] == other.sparse[new]
        return old == new and (old in self._equal_constants or self._is_shared_or_input(old))

    def _is_shared_or_input(self, name: str) -> bool:
        """Whether a tensor is paired, or is an input of both graphs."""
        return name in self.shared or not any(name in flow.producers or flow.is_constant(name) for flow in self.flows)

    def _differ_only_in_subgraphs(self, old: Step, new: Step) -> bool:
        """Whether two If, Loop or Scan nodes have the same inputs, outputs and attributes, apart from their bodies."""
        if old.op not in ("If", "Loop", "Scan") or old.outputs != new.outputs or not self._same_wiring(old, new):
            return False
        sides = zip(self.flows, (old, new), strict=True)
        if not all(
            flow.is_constant(name) or self._is_shared_or_input(name) for flow, step in sides for name in step.reads
        ):
            return False
        return _attributes_without_bodies(old) == _attributes_without_bodies(new)


def _subgraphs_by_attribute(step: Step) -> dict[str, GraphProto]:
    return {setting.name: setting.g for setting in step.proto.attribute if setting.HasField("g")}


def _attributes_without_bodies(step: Step) -> dict[str, object]:
    """A node's attributes, with each subgraph reduced to its inputs' names and its number of outputs."""
    outline: dict[str, object] = {setting.name: setting for setting in step.proto.attribute}
    for name, graph in _subgraphs_by_attribute(step).items():
        outline[name] = [value.name for value in graph.input], len(graph.output)
    return outline


def _opsets(flow: Dataflow) -> dict[str, int]:
    return {domain_of(opset.domain): opset.version for opset in flow.model.proto.opset_import}


def _definition(flow: Dataflow, node: NodeProto) -> object:
    """A key that is equal for two nodes with equal attributes, subgraphs and called functions."""
    attributes = sorted(node.attribute, key=lambda setting: setting.name)
    if all(setting.type in _PLAIN_ATTRIBUTES for setting in attributes) and flow.callee(node) is None:
        return attributes
    called = [flow.callee(inner) for inner in flow.nodes_within([node])]
    whole = ModelProto(functions=[function for function in called if function is not None])
    whole.graph.node.add(attribute=attributes)
    for tensor in stored_tensors(whole):
        if tensor.HasField("raw_data"):
            digest = hashlib.sha256()
            for chunk in flow.model.payload(tensor.raw_data).chunks():
                digest.update(chunk.data)
            tensor.raw_data = digest.digest()
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return whole


def _same_values(original: Dataflow, old: TensorProto, other: Dataflow, new: TensorProto) -> bool:
    """Whether two initializers have the same type, shape and bytes."""
    if old.data_type != new.data_type or old.dims != new.dims:
        return False
    if old.HasField("raw_data") and new.HasField("raw_data"):
        return _same_chunks(original.model.payload(old.raw_data).chunks(), other.model.payload(new.raw_data).chunks())
    first, second = original.model.tensor(old), other.model.tensor(new)
    return first.array().tobytes() == second.array().tobytes() if first and second else old == new


def _same_chunks(first: Iterable[Array], second: Iterable[Array]) -> bool:
    # Chunks of unequal length count as a change, which only costs a needless check.
    return all(a is not None and b is not None and np.array_equal(a, b) for a, b in zip_longest(first, second))
