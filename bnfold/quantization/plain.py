"""Finds the best model that has everything in int8: with or without equalizing, by which ranges, with which biases."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain
from pathlib import Path

from bnfold.analysis.dataflow import Dataflow
from bnfold.comparison.sensitivity import NoiseMeter, worst_db
from bnfold.errors import InputError
from bnfold.inputs.data import Sample
from bnfold.model.dtypes import Array
from bnfold.model.io.read import load
from bnfold.model.proto import ModelProto
from bnfold.options import Progress, QuantizeOptions
from bnfold.quantization import biases
from bnfold.quantization.preparation import Prepared
from bnfold.quantization.quantizer import RANGE_METHODS, Calibration, quantized
from bnfold.results import Choice, RangeMethod
from bnfold.runtime.limits import loop_seconds
from bnfold.runtime.sessions import RunError, Session, spelled_options


@dataclass(frozen=True)
class Recipe:
    """All that it takes to quantize the model again."""

    prepared: Prepared
    calibration: Calibration
    options: QuantizeOptions
    method: RangeMethod = "halfway"
    # What to take from the bias of each layer that is corrected.
    bias_errors: Mapping[str, Array] = field(default_factory=dict)

    def quantize(self, in_int16: Collection[str] = ()) -> ModelProto:
        flow = self.prepared.flow
        precise = {step.proto.name for name in in_int16 if name in flow.stored for step in flow.consumers[name]}
        errors = {layer: each for layer, each in self.bias_errors.items() if layer not in precise}
        proto = biases.corrected(flow, errors) if errors else self.prepared.proto
        return quantized(proto, self.calibration, self.method, self.options, in_int16)


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe
    proto: ModelProto
    choice: Choice


def measure(proto: ModelProto, meter: NoiseMeter, custom_ops: Sequence[Path]) -> Array:
    """The noise in each part of the outputs."""
    outputs, seconds = list(meter.references[0].outputs), loop_seconds(proto.ByteSize())
    try:
        session = Session(proto, spelled_options(custom_ops))
        return meter.measure(lambda feeds: session.run(outputs, feeds, seconds))
    except RunError as error:
        hint = "leave the node out with --keep-float NAME"
        raise InputError(f"onnxruntime can't run what its quantizer made of the model ({error}); {hint}") from None


class PlainSearch:
    """Makes one decision after another, each by measuring. `choices` records every candidate."""

    def __init__(self, meter: NoiseMeter, options: QuantizeOptions, folder: Path, progress: Progress) -> None:
        self._meter, self._options, self._folder, self._progress = meter, options, folder, progress
        self._samples = [each.sample for each in meter.references]
        self._tried: dict[tuple[bool, RangeMethod, bool], Choice] = {}

    def best(self, models: Iterable[Prepared], other_samples: Iterable[Sample]) -> Candidate:
        """`other_samples` are the calibration samples that the meter doesn't hold."""
        # Only the winner is calibrated on all samples. The equalized model comes last, and so wins a tie.
        best = self._better(self._try(self._calibrated(each)) for each in models)
        recipe, count = best.recipe, best.recipe.calibration.samples
        for sample in other_samples:
            self._progress(f"calibrating: {sample.place}" if sample.place else "calibrating", sample.share_done)
            recipe.calibration.add(sample)
        errors = biases.mean_errors(
            recipe.prepared.flow, Dataflow.of(load(best.proto)), self._samples, self._options.run.custom_ops
        )
        best = best if recipe.calibration.samples == count else self._try(recipe)
        if errors:
            best = self._better([self._try(replace(recipe, bias_errors=errors)), best])
        others = (replace(best.recipe, method=method) for method in RANGE_METHODS if method != recipe.method)
        return self._better(chain([best], map(self._try, others)))

    def choices(self, chosen: Candidate) -> tuple[Choice, ...]:
        return tuple(replace(each, chosen=each is chosen.choice) for each in self._tried.values())

    def _calibrated(self, prepared: Prepared) -> Recipe:
        calibration = Calibration(prepared, self._folder, self._options.run.custom_ops)
        for number, sample in enumerate(self._samples):
            name = "equalized" if prepared.is_equalized else "fused"
            self._progress(f"calibrating the {name} model", number / len(self._samples))
            calibration.add(sample)
        return Recipe(prepared, calibration, self._options)

    def _try(self, recipe: Recipe) -> Candidate:
        self._progress(f"quantizing and measuring candidate {len(self._tried) + 1}")
        proto, key = recipe.quantize(), (recipe.prepared.is_equalized, recipe.method, bool(recipe.bias_errors))
        self._tried[key] = Choice(*key, worst_db(measure(proto, self._meter, self._options.run.custom_ops)))
        return Candidate(recipe, proto, self._tried[key])

    @staticmethod
    def _better(candidates: Iterable[Candidate]) -> Candidate:
        return reduce(lambda best, new: new if new.choice.snr_db >= best.choice.snr_db else best, candidates)
