"""Runs two models on batch after batch, and sums how close each tensor that they share is."""

from collections.abc import Iterator
from math import inf
from typing import Any

from bnfold.analysis.dataflow import Dataflow, Step
from bnfold.inputs.data import Sample
from bnfold.model.dtypes import BFLOAT16, FLOATS, numpy_type
from bnfold.model.precision import Precision
from bnfold.model.proto import text
from bnfold.model.signature import declared, fed_inputs
from bnfold.options import RunOptions
from bnfold.pairing.closeness import Agreement, Closeness, RescaledCloseness, numbers_in
from bnfold.pairing.diff import Diff
from bnfold.pairing.distance import is_float
from bnfold.results import LayerCloseness, OutputCloseness
from bnfold.runtime.batching import BatchSizer
from bnfold.runtime.engine import DoesNotRunError, Engine, Missing, Values
from bnfold.runtime.limits import loop_seconds
from bnfold.runtime.runner import Runner
from bnfold.runtime.stages import named_tensors, side_by_side

# For a drop, equal values count as this close, which is past float32's precision.
_EXACT_DB = 150.0
# Up to this size, a model's stages stay loaded from one batch to the next.
_LARGEST_KEPT_OPEN, _OPEN_STAGES = 1 << 28, 64


class Tally:
    """Runs the two models side by side, so that a tensor is dropped as soon as both have made it."""

    def __init__(self, diff: Diff, options: RunOptions) -> None:
        self._diff, self._outputs = diff, set(diff.original.outputs)
        self._engine = Engine(options.custom_ops, loop_seconds(diff.weight_bytes), use_runtime=True)
        if diff.weight_bytes <= _LARGEST_KEPT_OPEN:
            self._engine.most_sessions = _OPEN_STAGES
        # onnxruntime can't compute in bfloat16.
        self._precision = Precision(frozenset({BFLOAT16} & (diff.facts[0].float_types | diff.facts[1].float_types)))
        self.sizer = BatchSizer(Runner(self._engine, diff.original, self._precision))
        self._inputs = [value.name for value in fed_inputs(diff.original.model.proto)]
        shared = [name for step in diff.other.steps for name in step.outputs if name in diff.shared]
        # For each side, and each of the original's names, the tensor to look at.
        self._watched = [_as_read(flow, [*self._inputs, *shared]) for flow in diff.flows]
        rescaled = diff.pairing.rescaled
        self.closeness = {name: RescaledCloseness() if name in rescaled else Closeness() for name in self._watched[0]}
        self._agreement = {name: Agreement() for name in self._outputs}

    def add(self, sample: Sample) -> None:
        runs = [
            named_tensors(self._engine, flow, self._feeds(flow, sample.feeds), names, self._precision)
            for flow, names in zip(self._diff.flows, self._watched, strict=True)
        ]
        for name, *pair in side_by_side(*runs):
            self._add_pair(name, pair, sample)

    def outputs(self) -> Iterator[OutputCloseness]:
        for name in dict.fromkeys(self._diff.original.outputs):
            if (found := self.closeness[name]).has_evidence:
                yield OutputCloseness(text(name), found.snr_db, found.cosine, self._agreement[name].share)

    def layers(self) -> list[LayerCloseness]:
        """A layer's drop is from the noisiest of the measured tensors that lead to it."""
        diff, found = self._diff, list[LayerCloseness]()
        measured = {name: each.snr_db for name, each in self.closeness.items() if each.has_evidence}
        levels = {name: measured[name] for name in self._inputs if name in measured}
        for step in diff.other.steps:
            before = min([_EXACT_DB, *(levels.get(name, inf) for name in step.reads)])
            for name in step.outputs:
                levels[name] = measured.get(name, before)
                if name in measured:
                    producer, drop = _producer(diff.other, step), before - min(measured[name], _EXACT_DB)
                    node, layer = diff.label(producer), diff.written(producer.outputs[0])
                    found.append(LayerCloseness(text(name), node, measured[name], drop, len(found), layer))
        return sorted(found, key=lambda each: -each.drop_db)

    def _feeds(self, flow: Dataflow, feeds: Values) -> Values:
        types = {value.name: declared(value)[0] for value in fed_inputs(flow.model.proto)}
        cast = {
            name: value.astype(numpy_type(types[name]), copy=False)
            for name, value in feeds.items()
            if is_float(value) and types[name] in FLOATS
        }
        return {name: self._precision.value(value) for name, value in (feeds | cast).items()}

    def _add_pair(self, name: str, pair: list[Any], sample: Sample) -> None:
        is_output = name in self._outputs
        for side, value in enumerate(pair):
            if is_output and isinstance(value, Missing):
                raise DoesNotRunError(f"the {'second model' if side else 'original'} can't be run: {value.reason}")
        expected, actual = map(numbers_in, pair)
        if expected is None or actual is None:
            return
        if sample.filled and expected.shape[:1] == actual.shape[:1] == sample.filled[1:]:
            expected, actual = expected[: sample.filled[0]], actual[: sample.filled[0]]
        if is_output:
            self._agreement[name].add(expected, actual)
        # An inner name that has another shape, or no floats, doesn't mean the same thing.
        if is_output or (is_float(expected) and is_float(actual) and expected.shape == actual.shape):
            self.closeness[name].add(expected, actual)


def _as_read(flow: Dataflow, names: list[str]) -> dict[str, str]:
    """Each tensor as the next layers get it: behind its quantization, which may also do the work of its Relu."""

    def behind(name: str, op_type: str) -> str | None:
        found = [
            step for step in flow.consumers.get(name, ()) if step.proto.op_type == op_type and step.reads[0] == name
        ]
        return found[0].outputs[0] if found else None

    outputs, taken = set(flow.outputs), set(names)
    rounded = {name: behind(behind(name, "QuantizeLinear") or "", "DequantizeLinear") for name in names}
    return {name: own if own and own not in taken and name not in outputs else name for name, own in rounded.items()}


def _producer(flow: Dataflow, step: Step) -> Step:
    while step.proto.op_type in ("QuantizeLinear", "DequantizeLinear") and step.reads[0] in flow.producers:
        step = flow.producers[step.reads[0]]
    return step
