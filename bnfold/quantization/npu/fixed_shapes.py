"""Fixes a model's shapes and folds its shape arithmetic into constants, for a target that compiles for one size."""

from dataclasses import replace

from bnfold.data.batching import BatchSizer
from bnfold.data.input_shapes import requested_sizes
from bnfold.data.inputs import Inputs
from bnfold.errors import InputError
from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.analysis.operators import READS_SHAPE_ONLY
from bnfold.graph.dtypes import elem_type_of
from bnfold.graph.index import Index
from bnfold.graph.model import Model
from bnfold.graph.proto import ValueInfoProto, text
from bnfold.graph.signature import declared, fed_inputs, set_sizes
from bnfold.graph.tensors import InMemory
from bnfold.options import RunOptions
from bnfold.runtime.engine import Values
from bnfold.runtime.runners import runner_for


def with_fixed_inputs(original: Model, options: RunOptions) -> Model:
    """A copy with fixed input shapes and a batch size of 1. Sizes come from --shape, or else from the data."""
    model = original.editable_copy()
    shapes, symbols = requested_sizes(model.proto, options.shape)
    for value in fed_inputs(model.proto):
        stated = [symbols.get(size) if isinstance(size, str) else size for size in declared(value)[1] or ()]
        if stated or value.name in shapes:
            set_sizes(value, shapes.get(value.name) or (*stated,))
    options = replace(options, shape={})
    runner = runner_for([Dataflow.of(model)], options)
    sizer = BatchSizer(runner)
    seen: dict[str, tuple[int, ...]] = {}
    for batch in Inputs(runner.flow, options, sizer).samples({}):
        for name, sizes in batch.sample_shapes.items():
            if seen.setdefault(name, sizes) != sizes:
                unlike = f"`{text(name)}` is both {list(seen[name])} and {list(sizes)} in --inputs"
                cause = f"the target needs fixed shapes, and {unlike}"
                raise InputError(f"{cause}; pad the samples to one size, or resize pictures with --shape")
    for value in fed_inputs(model.proto):
        set_sizes(value, seen[value.name])
    return model


def without_shape_arithmetic(model: Model, feeds: Values, options: RunOptions) -> Model:
    """A copy of a model in which each tensor that is computed only from shapes and constants becomes a constant.

    The values, and the shapes of the model's inputs and outputs, are fixed to those of a run on `feeds`.
    """
    flow = Dataflow.of(model)
    known = set[str]()  # tensors that depend only on shapes and constants
    wanted = dict.fromkeys(flow.outputs)
    for step in flow.steps:
        if step.op in READS_SHAPE_ONLY or (
            step.reads and all(name in known or flow.is_constant(name) for name in step.reads)
        ):
            known.update(step.outputs)
        else:
            wanted |= dict.fromkeys(name for name in step.reads if name in known or name in flow.static)
    probed = model.editable_copy()
    probed.proto.graph.output.extend(ValueInfoProto(name=name) for name in wanted if name not in flow.outputs)
    values = runner_for([Dataflow.of(probed)], options).outputs(feeds)
    index = Index(model.editable_copy())
    for name in (name for name in wanted if name not in flow.outputs):
        stored = InMemory(values[name], elem_type_of(values[name]))
        index.root.redirect(name, index.root.add_constant(stored, name, "fixed"))
    index.root.sweep()
    index.commit()
    graph = index.model.proto.graph
    del graph.value_info[:]
    for value in (*fed_inputs(index.model.proto), *graph.output):
        set_sizes(value, (feeds | values)[value.name].shape)
    return index.model
