"""All that it takes to quantize a model, again and again, and to measure what comes of it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bnfold.errors import InputError
from bnfold.model.dtypes import Array
from bnfold.model.proto import ModelProto
from bnfold.options import QuantizeOptions
from bnfold.quantization import biases
from bnfold.quantization.preparation import Prepared
from bnfold.quantization.quantizer import Calibration, quantized
from bnfold.quantization.sensitivity import NoiseMeter
from bnfold.results import Choice, RangeMethod
from bnfold.runtime.limits import loop_seconds
from bnfold.runtime.sessions import RunError, Session, options_for_many_runs


@dataclass(frozen=True)
class Recipe:
    prepared: Prepared
    calibration: Calibration
    options: QuantizeOptions
    method: RangeMethod = "halfway"
    # What to take from the bias of each layer that is corrected.
    bias_errors: Mapping[str, Array] = field(default_factory=dict)
    # The names of the weights that get 7 bits.
    seven_bits: Collection[str] = ()
    # The other weights' scales, once they are known.
    scales: Mapping[str, Array] = field(default_factory=dict)

    def quantize(self, in_int16: Collection[str] = ()) -> ModelProto:
        flow = self.prepared.flow
        precise = {step.proto.name for name in in_int16 if name in flow.stored for step in flow.consumers[name]}
        errors = {layer: each for layer, each in self.bias_errors.items() if layer not in precise}
        proto = biases.corrected(flow, errors) if errors else self.prepared.proto
        return quantized(proto, self.calibration, self.method, self.options, in_int16, self.seven_bits, self.scales)


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe
    proto: ModelProto
    choice: Choice


def measure(proto: ModelProto, meter: NoiseMeter, custom_ops: Sequence[Path]) -> Array:
    """The noise in each part of the outputs."""
    outputs, seconds = list(meter.references[0].outputs), loop_seconds(proto.ByteSize())
    try:
        session = Session(proto, options_for_many_runs(custom_ops, True))
        return meter.measure(lambda feeds: session.run(outputs, feeds, seconds))
    except RunError as error:
        hint = "leave the node out with --keep-float NAME"
        raise InputError(f"onnxruntime can't run what its quantizer made of the model ({error}); {hint}") from None
