"""Measures the noise that each rounding alone puts on each part of the outputs. Such noise nearly adds up."""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import Any

import numpy as np

from bnfold.comparison.outputs import Parts, Reference
from bnfold.model.dtypes import Array
from bnfold.options import Progress
from bnfold.pairing.accumulators import decibels, numbers_in
from bnfold.quantization.roundings import Rounding
from bnfold.quantization.trials import Trials, in_threads
from bnfold.runtime.engine import Values

# Every rounding is tried on the first batches, until the tensors between the stages, and an eighth of the weights
# for each batch, add up to this. That bounds the memory and, roughly, the time.
_FIRST_PASS_BYTES, _MOST_BATCHES = 1 << 24, 32
# Those that cause this share of the noise, up to a number, are tried on several times as many batches.
_REFINED_SHARE, _MOST_REFINED, _REFINED_TIMES = 0.9, 32, 5
# Stands for a NaN or another shape: noise this many times the signal.
_RUINED = 1e3


class NoiseMeter:
    """Gives one figure for each part of each output: the noise's power over the signal's."""

    def __init__(self, parts: Parts, references: Sequence[Reference]) -> None:
        self.references = references
        self._places = [
            (name, index) for name in references[0].outputs for index in [part.slices for part in parts[name]] or [()]
        ]
        self._signal = sum(self.sums(each, each.outputs)[0] for each in references) / self.samples

    @property
    def samples(self) -> int:
        return sum(each.sample.count for each in self.references)

    def sums(self, reference: Reference, results: Mapping[str, Any]) -> Array:
        """The signal and the noise of each part, in one batch."""
        pairs, sums = reference.beside(results), np.zeros((2, len(self._places)))
        with np.errstate(all="ignore"):  # each thread has its own setting
            for at, (name, index) in enumerate(self._places):
                expected, actual = pairs[name]
                if expected.shape != actual.shape:
                    sums[1, at] = inf
                    continue
                finite = np.isfinite(expected[index])
                first, second = (each[index][finite].astype(np.float64) for each in (expected, actual))
                sums[:, at] = np.square(first).sum(), np.square(second - first).sum()
        return sums

    def relative(self, noise: Array, samples: int) -> Array:
        """Against the signal of all references, since a few samples may give a part almost none."""
        ratios = noise / samples / np.where(self._signal > 0, self._signal, inf)
        return np.asarray(np.nan_to_num(ratios, nan=_RUINED).clip(max=_RUINED))

    def measure(self, run: Callable[[Values], Values]) -> Array:
        """For a model, against the original."""
        sums = in_threads(lambda each: self.sums(each, run(each.sample.feeds))[1], self.references)
        return self.relative(np.sum(list(sums), 0), self.samples)


def worst_db(noise: Array) -> float:
    return decibels(1, float(noise.max(initial=0)))


def noise_of_each(
    trials: Trials, roundings: Sequence[Rounding], meter: NoiseMeter, progress: Progress
) -> dict[Rounding, Array]:
    baselines, held = list[tuple[Reference, Values]](), 0
    for reference in meter.references[:_MOST_BATCHES]:
        if held < _FIRST_PASS_BYTES:
            baselines.append(_baseline(trials, reference))
            held += sum(getattr(value, "nbytes", 0) for value in baselines[-1][1].values()) + trials.weight_bytes // 8
    noise = _one_at_a_time(trials, roundings, baselines, meter, progress, "measuring")
    ranked = sorted(roundings, key=lambda each: -noise[each].sum())
    totals = np.cumsum([noise[each].sum() for each in ranked])
    loudest = ranked[: min(_MOST_REFINED, 1 + int(np.searchsorted(totals, _REFINED_SHARE * totals[-1])))]
    # Spread over the data, whose first samples may all be of one kind.
    rest = meter.references[len(baselines) :]
    more = [_baseline(trials, each) for each in rest[:: max(1, len(rest) // (_REFINED_TIMES * len(baselines)))]]
    more = more[: _REFINED_TIMES * len(baselines)]
    if more:
        again = _one_at_a_time(trials, loudest, more, meter, progress, "measuring again")
        weights = [sum(reference.sample.count for reference, _ in each) for each in (baselines, more)]
        noise |= {each: np.average([noise[each], again[each]], 0, weights) for each in loudest}
    return noise


def shares(noise: Mapping[Rounding, Array]) -> dict[Rounding, float]:
    """The largest first."""
    total = sum(float(each.sum()) for each in noise.values()) or 1
    return {each: float(noise[each].sum()) / total for each in sorted(noise, key=lambda each: -noise[each].sum())}


def _baseline(trials: Trials, reference: Reference) -> tuple[Reference, Values]:
    """The unrounded model takes the original's place, so that no other difference counts as noise."""
    values, sample = trials.unrounded(reference.sample.feeds), reference.sample
    arrays = {name: numbers_in(values[name]) for name in reference.outputs}
    outputs = {name: sample.without_repeats(each) for name, each in arrays.items() if each is not None}
    return Reference(sample, outputs, reference.row_axes), values


def _one_at_a_time(
    trials: Trials,
    roundings: Sequence[Rounding],
    baselines: Sequence[tuple[Reference, Values]],
    meter: NoiseMeter,
    progress: Progress,
    verb: str,
) -> dict[Rounding, Array]:
    def noise_of(rounding: Rounding) -> Array:
        run = trials.with_only({rounding})
        noise = np.sum([meter.sums(reference, run(values))[1] for reference, values in baselines], 0)
        return meter.relative(noise, sum(reference.sample.count for reference, _ in baselines))

    found = {}
    for number, (rounding, noise) in enumerate(zip(roundings, in_threads(noise_of, roundings), strict=True), 1):
        progress(f"{verb}: quantized tensor {number} of {len(roundings)}", number / len(roundings))
        found[rounding] = noise
    return found
