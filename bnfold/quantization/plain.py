"""Finds the best model that has everything in int8: with or without equalizing, by which ranges, with which biases."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from bnfold.analysis.dataflow import Dataflow, Step
from bnfold.analysis.operators import LINEAR
from bnfold.comparison.steps import runner_for
from bnfold.inputs.data import Sample
from bnfold.model.dtypes import Array
from bnfold.model.io.read import load
from bnfold.model.proto import ModelProto
from bnfold.options import Progress, QuantizeOptions
from bnfold.quantization import biases
from bnfold.quantization.fallback import roundings_of, with_floats
from bnfold.quantization.preparation import Prepared
from bnfold.quantization.quantizer import Calibration, weight_scales
from bnfold.quantization.recipe import Candidate, Recipe, measure
from bnfold.quantization.sensitivity import NoiseMeter, worst_db
from bnfold.quantization.trials import in_threads
from bnfold.quantization.work import shapes_and_floats
from bnfold.results import Choice

# On x86 without VNNI, most saturation is in the first convolution: a picture's bright areas meet smooth filters there.
# 7-bit weights prevent it, and are worth this much.
_WORTH_OF_SEVEN_BITS_DB = 3.0


class PlainSearch:
    """Makes one decision after another, each by measuring."""

    def __init__(self, meter: NoiseMeter, options: QuantizeOptions, folder: Path, progress: Progress) -> None:
        self._meter, self._options, self._folder, self._progress = meter, options, folder, progress
        self._samples, self._custom_ops = [each.sample for each in meter.references], options.run.custom_ops
        self._tried: list[Choice] = []

    def best(self, models: Iterable[Prepared], other_samples: Iterable[Sample]) -> Candidate:
        """`other_samples` are the calibration samples that the meter doesn't hold. Only the winning model gets them."""
        # The quantizer is Python code, so one model can be calibrated while the other is quantized.
        candidates = [self._measured(*each) for each in in_threads(self._first_quantized, models)]
        # The equalized model comes last, and wins a tie.
        first = _best_of(*reversed(candidates))
        del candidates
        recipe, count = first.recipe, first.recipe.calibration.samples
        for sample in other_samples:
            self._progress(f"calibrating: {sample.place}" if sample.place else "calibrating", sample.share_done)
            recipe.calibration.add(sample)
        later = []
        if errors := self._bias_errors(recipe, first.proto, biases.layers_with_bias(recipe.prepared.flow)):
            later.append(self._try(replace(recipe, bias_errors=errors)))
        recipe = _best_of(first, *later).recipe
        later.append(self._try(replace(recipe, method="average")))
        # If narrower ranges are better, wider ones are not.
        if _best_of(first, *later) is not later[-1]:
            later.append(self._try(replace(recipe, method="extremes")))
        if _best_of(first, *later) is first and recipe.calibration.samples > count:
            self._tried.remove(first.choice)
            first = self._try(first.recipe)
        best = _best_of(first, *later)
        return self._with_eight_bits_if_worth_it(best)

    def choices(self, chosen: Candidate) -> tuple[Choice, ...]:
        return tuple(replace(each, chosen=each is chosen.choice) for each in self._tried)

    def _first_quantized(self, prepared: Prepared) -> tuple[Recipe, ModelProto]:
        shapes, floats = shapes_and_floats(runner_for([prepared.flow], self._options.run), self._samples[0].feeds)
        calibration = Calibration(prepared, shapes, floats, self._folder, self._custom_ops)
        for number, sample in enumerate(self._samples):
            name = "equalized" if prepared.is_equalized else "fused"
            self._progress(f"calibrating the {name} model", number / len(self._samples))
            calibration.add(sample)
        layers = [each for each in _first_convolutions(prepared.flow) if each.proto.name not in prepared.float_nodes]
        recipe = Recipe(prepared, calibration, self._options, seven_bits=[each.reads[1] for each in layers])
        scales = weight_scales(prepared.proto, proto := recipe.quantize())
        return replace(recipe, scales={name: scales[name] for name in scales.keys() - recipe.seven_bits}), proto

    def _with_eight_bits_if_worth_it(self, best: Candidate) -> Candidate:
        recipe, needed_db = best.recipe, best.choice.snr_db + _WORTH_OF_SEVEN_BITS_DB
        if not recipe.seven_bits:
            return best
        # Float weights show the most that another bit could gain, without quantizing again.
        roundings = roundings_of(best)
        in_float = {each for each in roundings.all if each.tensor in recipe.seven_bits}
        if self._snr_db(with_floats(recipe.prepared.flow, roundings, in_float)) < needed_db:
            return best
        layers = [each for each in _first_convolutions(recipe.prepared.flow) if each.proto.name in recipe.bias_errors]
        wider = self._try(replace(recipe, seven_bits=()), again_for=layers)
        return wider if wider.choice.snr_db >= needed_db else best

    def _try(self, recipe: Recipe, again_for: Sequence[Step] = ()) -> Candidate:
        """`again_for` are the layers whose weights round in another way now, and whose biases must follow."""
        self._progress(f"quantizing and measuring candidate {len(self._tried) + 1}")
        proto = recipe.quantize()
        if again_for:
            recipe = replace(recipe, bias_errors={**recipe.bias_errors, **self._bias_errors(recipe, proto, again_for)})
            proto = recipe.quantize()
        return self._measured(recipe, proto)

    def _measured(self, recipe: Recipe, proto: ModelProto) -> Candidate:
        traits = recipe.prepared.is_equalized, recipe.method, bool(recipe.bias_errors), bool(recipe.seven_bits)
        self._tried.append(Choice(*traits, self._snr_db(proto)))
        return Candidate(recipe, proto, self._tried[-1])

    def _bias_errors(self, recipe: Recipe, proto: ModelProto, layers: Sequence[Step]) -> dict[str, Array]:
        return biases.mean_errors(
            recipe.prepared.flow, layers, Dataflow.of(load(proto)), self._samples, self._custom_ops
        )

    def _snr_db(self, proto: ModelProto) -> float:
        return worst_db(measure(proto, self._meter, self._custom_ops))


def _best_of(*candidates: Candidate) -> Candidate:
    """The first wins a tie."""
    return max(candidates, key=lambda each: each.choice.snr_db)


def _first_convolutions(flow: Dataflow) -> list[Step]:
    """Those that no other layer lies in front of."""
    found, behind_a_layer = [], set[str]()
    for step in flow.steps:
        is_behind = not behind_a_layer.isdisjoint(step.reads)
        if step.op == "Conv" and not is_behind and step.reads[1] in flow.stored:
            found.append(step)
        if is_behind or step.op in LINEAR:
            behind_a_layer.update(step.outputs)
    return found
