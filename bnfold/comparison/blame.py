"""The steps of --sensitivity: find the roundings, measure each, and try the worst ones in float."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from math import inf

import numpy as np

from bnfold.analysis.dataflow import Dataflow
from bnfold.comparison.float_weights import FloatWeights
from bnfold.comparison.outputs import Parts, Reference
from bnfold.comparison.roundings import Rounding, Roundings, activations_of
from bnfold.comparison.sensitivity import NoiseMeter, noise_of_each, shares, worst_db
from bnfold.comparison.trials import Trials
from bnfold.errors import InputError
from bnfold.model.proto import text
from bnfold.model.stored import Model
from bnfold.options import Progress, RunOptions
from bnfold.paths import before_equalizing
from bnfold.results import CompareResult, FloatTrial, Sensitivity
from bnfold.wording import counted

_TENSORS_TRIED_IN_FLOAT = (0, 1, 3, 10)
# If taking out every rounding gains less than this, most of the noise has another cause.
_EXPLAINED_DB = 3.0


class Blame:
    def __init__(self, original: Dataflow, other: Dataflow, versions: Iterable[Model]) -> None:
        """`versions` are folded forms of the original, which the second model may have been made from."""
        self._original, self._roundings = original, Roundings(other, activations_of(original))
        if not self._roundings.all:
            cause = "--sensitivity needs QuantizeLinear and DequantizeLinear pairs, and the second model has none"
            raise InputError(f"{cause}; quantize it in QDQ form, or leave the flag out")
        self._estimated = restore_weights(self._roundings, chain([original], map(Dataflow.of, versions)))

    def added_to(
        self, result: CompareResult, parts: Parts, references: Sequence[Reference], run: RunOptions, progress: Progress
    ) -> CompareResult:
        roundings, meter = self._roundings, NoiseMeter(parts, references)
        trials = Trials(roundings, run.custom_ops, references[0].sample.feeds)
        ranked = shares(noise_of_each(trials, roundings.all, meter, progress))
        tried = []
        for count in sorted({min(each, len(ranked)) for each in _TENSORS_TRIED_IN_FLOAT}):
            progress(f"measuring with {counted(count, 'tensor')} in float")
            in_float = list(ranked)[:count]
            snr_db = worst_db(meter.measure(trials.with_only(ranked.keys() - in_float)))
            tried.append(FloatTrial(count, snr_db, meter.samples, tuple(roundings.nodes_touching(in_float))))
        warnings = list(result.warnings)
        if self._estimated:
            warnings.append(
                f"the original lacks the float values of {counted(self._estimated, 'quantized weight')}, so their "
                "shares are estimates; name the float model that was quantized as ORIGINAL"
            )
        elif (unrounded := worst_db(meter.measure(trials.with_only(set())))) < tried[0].snr_db + _EXPLAINED_DB < inf:
            warnings.append(
                f"with no tensor rounded, the second model still has only {unrounded:.1f} dB, so rounding is not the "
                "main cause; see the layers with the largest drops"
            )
        listed = [self._listed(member, ranked.get(member, 0.0)) for each in ranked for member in each.group]
        listed.sort(key=lambda each: -each.share)
        return replace(result, sensitivity=tuple(listed), float_trials=tuple(tried), warnings=tuple(warnings))

    def _listed(self, rounding: Rounding, share: float) -> Sensitivity:
        name = name_in(self._original, self._roundings, rounding)
        return Sensitivity(name, self._roundings.node_name(rounding), rounding.kind, share)


def name_in(original: Dataflow, roundings: Roundings, rounding: Rounding) -> str:
    """The original's name for a rounded tensor, or else its own."""
    name = before_equalizing(rounding.tensor)
    if rounding.tensor in original.producers or rounding.tensor in original.stored:
        return text(rounding.tensor)
    if rounding.kind == "weight" and name not in original.stored:
        # A fold renames a weight, but not its layer.
        for reader in roundings.readers(rounding)[:1]:
            layer = next((step for step in original.steps if step.proto.name == reader.proto.name != ""), None)
            at = next((at for at, each in enumerate(reader.reads) if each in rounding.results), len(reader.reads))
            if layer and at < len(layer.reads) and original.is_constant(layer.reads[at]):
                return text(layer.reads[at])
    return text(name)


def restore_weights(roundings: Roundings, float_models: Iterable[Dataflow]) -> int:
    """Give each weight that is stored as integers its float values. Returns how many had to be estimated."""
    pending = {each: each.stored for each in roundings.all if each.stored}
    models = iter(float_models)
    while pending and (flow := next(models, None)):
        weights = FloatWeights(flow)
        for rounding, stored in list(pending.items()):
            if found := weights.behind(stored, rounding.tensor):
                roundings.set_float_weight(rounding, *found)
                del pending[rounding]
    rng = np.random.default_rng(0)
    for rounding, stored in pending.items():
        roundings.set_float_weight(rounding, rounding.tensor, stored.estimated(rng))
    return len(pending)
