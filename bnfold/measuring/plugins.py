"""Removes plugins from the end of a model: operators that onnxruntime lacks, such as TensorRT's NMS.

The tensors that they read become outputs, so that the rest of the model can be run and measured.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np

from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.analysis.facts import ModelFacts
from bnfold.graph.dtypes import is_float
from bnfold.graph.model import Model
from bnfold.graph.proto import AttributeProto, ModelProto, ValueInfoProto, label, set_tensors, text
from bnfold.measuring.ends import steps_after_the_layers
from bnfold.runtime.sessions import unknown_operators
from bnfold.wording import listed, quoted


class PluginEnd:
    """A model split into a `body` that onnxruntime can run, and the `steps` from its plugins to its outputs.

    If the model has no plugins, `body` is the model itself.
    """

    def __init__(self, model: Model, custom_ops: Sequence[Path]) -> None:
        self.model = self.body = model
        self.steps: list[Step] = []
        # For each tensor that became an output, the model's outputs that depend on it.
        self.stands_for: dict[str, list[str]] = {}
        # With --custom-ops, the user's library supplies the kernels.
        if custom_ops or not any(node.domain for node in model.proto.graph.node):
            return
        unknown = unknown_operators(model.proto)
        flow = Dataflow.of(model)
        made = set[str]()
        for step in steps_after_the_layers(flow):
            if step.op in unknown or not made.isdisjoint(step.reads):
                self.steps.append(step)
                made.update(step.outputs)
        kept = flow.producers.keys() - made
        for output in (name for name in flow.outputs if name in made):
            for name in (name for name in flow.region([output], kept).leaves if name in kept):
                self.stands_for.setdefault(name, []).append(output)
        if not self.stands_for:
            self.steps = []
            return
        self._plugins = [step for step in self.steps if step.op in unknown]
        facts = ModelFacts(model)
        self.body = with_outputs(model, {name: facts.type_and_shape(flow, name)[0] for name in self.stands_for}, made)

    @property
    def notes(self) -> tuple[str, ...]:
        """A note for the user that says which plugins were not run, and what was measured instead."""
        if not self.steps:
            return ()
        plugins = listed(f"the {text(step.proto.op_type)} `{label(step.proto)}`" for step in self._plugins)
        read = listed(quoted(map(text, self.stands_for)))
        return (f"onnxruntime has no kernel for {plugins}, so that was not run; its input {read} is measured instead",)

    def difference_from(self, other: "PluginEnd") -> str | None:
        """An error message if the two models' removed steps differ, and otherwise None. They are compared, not run."""
        for mine, theirs in zip_longest(self._described_steps(), other._described_steps()):
            if not (mine and theirs and mine[1:] == theirs[1:]):
                cause = f"the models differ at {(mine or theirs)[0]}, which can't be run"
                return f"{cause}; give a kernel with --custom-ops, or export both models without that node"
        return None

    def _described_steps(self) -> Iterator[tuple[Step, str, list[int], list[str]]]:
        """Yield each removed step with its operator, the origins of its computed inputs, and its settings."""
        flow, facts = Dataflow.of(self.model), ModelFacts(self.model)
        computed = [*self.stands_for, *(name for step in self.steps for name in step.outputs)]
        for step in self.steps:
            constants = [tensor.array() for name in step.reads if (tensor := facts.constant(flow, name))]
            # Allow for converters: they round floats to float16, and a later opset turns some attributes into inputs.
            constants = [values.astype(np.float16) if is_float(values) else values for values in constants]
            settings = [str(values.ravel().tolist()) for values in constants]
            for setting in step.proto.attribute:
                is_list = not step.proto.domain and setting.type == AttributeProto.INTS
                settings.append(str(list(setting.ints) if is_list else setting.SerializeToString()))
            yield step, step.op, [computed.index(name) for name in step.reads if name in computed], sorted(settings)

    def as_model(self) -> Model:
        """The removed steps as a model of their own, with their constants and outputs."""
        flow, made = Dataflow.of(self.model), {name for step in self.steps for name in step.outputs}
        read = dict.fromkeys(name for step in self.steps for name in step.reads if name not in made)
        static, stored = flow.constants_of(read)
        end = self.model.editable_copy()
        end.proto = ModelProto(ir_version=end.proto.ir_version, opset_import=end.proto.opset_import)
        graph = end.proto.graph
        graph.name = "end"
        graph.node.extend(step.proto for step in (*static, *self.steps))
        for name in stored:
            graph.initializer.append(flow.stored[name])
            graph.initializer[-1].name = name
        described = (*self.model.proto.graph.input, *self.body.proto.graph.output)
        graph.input.extend(value for value in described if value.name in read and value.name not in stored)
        graph.output.extend(value for value in self.model.proto.graph.output if value.name in made)
        return end


def with_outputs(model: Model, added: Mapping[str, int], removed: Collection[str] = ()) -> Model:
    """A copy of a model with `added` as extra outputs, and without the nodes that produce the `removed` tensors.

    `added` maps each name to its element type, or to 0 if that is unknown.
    """
    result = model.editable_copy()
    graph = result.proto.graph
    outputs = {value.name: value for value in graph.output if value.name not in removed}
    for name, elem_type in added.items():
        if name not in outputs:
            outputs[name] = ValueInfoProto(
                name=name, type={"tensor_type": {"elem_type": elem_type}} if elem_type else None
            )
    nodes = [node for node in graph.node if not any(name in removed for name in node.output)]
    described = [value for value in graph.value_info if value.name not in removed and value.name not in outputs]
    del graph.node[:], graph.output[:], graph.value_info[:]
    graph.node.extend(nodes)
    graph.output.extend(outputs.values())
    graph.value_info.extend(described)
    return result


def with_outputs_renamed(model: Model, names: Mapping[str, str]) -> Model:
    """A copy of a model with outputs renamed. If another tensor already has a new name, the two swap names."""
    result = model.editable_copy()
    swapped = {new: old for old, new in names.items()} | dict(names)
    graph = result.proto.graph
    for node in graph.node:
        set_tensors(node, *([swapped.get(name, name) for name in side] for side in (node.input, node.output)))
    for value in (*graph.output, *graph.value_info):
        value.name = swapped.get(value.name, value.name)
    return result
