"""Measures a plan's model in its target, and how far other samples may differ."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from math import log10, sqrt
from pathlib import Path

import numpy as np

from bnfold.deployment.runtimes import runtime_of
from bnfold.errors import InputError
from bnfold.inputs.data import Sample
from bnfold.measuring.goals import no_classes
from bnfold.measuring.outputs import OutputErrors, OutputForms, Reference
from bnfold.measuring.scores import DEVIATIONS, scorer_for
from bnfold.measuring.trials import NoiseMeter, worst_db
from bnfold.model.dtypes import Array
from bnfold.model.io.write import saved
from bnfold.model.proto import text
from bnfold.options.lossy import Goals
from bnfold.pairing.distance import is_float
from bnfold.quantization.plan import Plan
from bnfold.quantization.samples import Role, Split
from bnfold.quantization.writer import written
from bnfold.results.comparison import WORST_DB, MetricDrop

# Stands for 0 as a divisor.
_NOTHING = 1e-200


@dataclass(frozen=True)
class Figures:
    """`noise` has a value for each part of the outputs, and `errors` its standard error, as a share of it."""

    samples: int
    noise: Array
    errors: Array
    # The share of the worst part's noise that the worst eighth of the samples causes.
    concentration: float
    # These are measured only for a goal, and then on `counted` samples.
    counted: int
    agreement: float | None
    metric: MetricDrop | None

    @property
    def snr_db(self) -> float:
        return worst_db(self.noise)

    @property
    def spread(self) -> float:
        """The standard deviation of one sample's noise in the worst part, as a share of the mean."""
        return float(self.errors[self.noise.argmax()]) * sqrt(self.samples)

    def uncertainty_db(self, samples: int) -> float:
        """Of the figure of that many such samples."""
        return 10 * log10(1 + DEVIATIONS * self.spread / sqrt(samples))

    def strain(self, goals: Goals, others: int, least_spread: float = 0) -> float:
        """The loss to expect at worst on that many other samples, over the loss that the tightest goal allows."""

        def with_margin(loss: Array | float, error: Array | float, samples: int, allowed: float) -> float:
            # Half of what a goal allows is margin enough. With more, a few unlucky samples would cost all the speed.
            margin = np.minimum(DEVIATIONS * error * sqrt(1 + samples / others), allowed / 2)
            return float(np.max(loss + margin)) / max(allowed, _NOTHING)

        strains = [0.0]
        if goals.min_snr is not None:
            errors = self.errors.clip(least_spread / sqrt(self.samples))
            strains.append(with_margin(self.noise, self.noise * errors, self.samples, allowed_noise(goals)))
        if goals.min_agreement is not None and self.agreement is not None:
            error = sqrt(self.agreement * (1 - self.agreement) / self.counted)
            strains.append(with_margin(1 - self.agreement, error, self.counted, 1 - goals.min_agreement))
        if goals.max_drop is not None and self.metric:
            low, high = self.metric.drop_interval
            strains.append(with_margin(self.metric.drop, (high - low) / 2 / DEVIATIONS, self.counted, goals.max_drop))
        return max(strains)


def allowed_noise(goals: Goals) -> float:
    """As a share of the signal. It is 0 if no goal is in decibels."""
    return 0 if goals.min_snr is None else 10 ** (-float(np.clip(goals.min_snr, WORST_DB, -WORST_DB)) / 10)


def references_for(forms: OutputForms, samples: Sequence[Sample]) -> list[Reference]:
    references = [forms.run(sample) for sample in samples]
    for reference in references:
        for name, values in reference.outputs.items():
            if is_float(values) and np.isnan(values).any():
                cause = f"the original gives NaN in `{text(name)}` on {reference.sample.kind}"
                raise InputError(f"{cause}; prepare the data as the model expects it")
    return references


def meter_for(forms: OutputForms, references: Sequence[Reference]) -> NoiseMeter:
    errors = OutputErrors(forms)
    for reference in references:
        errors.add(reference, reference.outputs)
    if errors.skipped or not any(values.size for reference in references for values in reference.outputs.values()):
        raise InputError("an output holds no finite numbers on --inputs, so it can't be measured; give other data")
    return NoiseMeter(errors.parts, references)


class Measurer:
    """On the samples of one role. Noise shows on those that stay in memory. Counting changed answers takes them all."""

    def __init__(self, forms: OutputForms, split: Split, role: Role, folder: Path) -> None:
        self._forms, self._split, self._role, self._path = forms, split, role, folder / "candidate.onnx"
        self.meter = meter_for(forms, references_for(forms, split.kept(role)))

    def require_measurable(self, goals: Goals) -> None:
        """Scores the original against itself, so that bad labels or a bad metric show before any work."""
        if (errors := self._errors_for(goals)) is None:
            return
        for reference in chain(self.meter.references, self._other_references()):
            errors.add(reference, reference.outputs)
        if errors.scorer:
            errors.scorer.drop()
        if goals.min_agreement is not None and _lowest_agreement(errors) is None:
            raise no_classes()

    def figures(self, plan: Plan, goals: Goals) -> Figures:
        runner = runtime_of(plan.options.target).quick_runner(saved(written(plan), self._path), plan.network.custom_ops)
        references, errors, by_piece = self.meter.references, self._errors_for(goals), []
        for reference in references:
            results = runner.outputs(reference.sample.feeds)
            by_piece.append(self.meter.noise(reference, results) * reference.sample.count)
            if errors:
                errors.add(reference, results)
        if errors:
            for reference in self._other_references():
                errors.add(reference, runner.outputs(reference.sample.feeds))
        noise, samples = np.array(by_piece), sum(reference.sample.count for reference in references)
        shares, signals = (values / values.sum(0).clip(_NOTHING) for values in (noise, self.meter.signals))
        spread = np.sqrt(np.square(shares - signals).sum(0) * len(noise) / max(1, len(noise) - 1))
        loudest = np.sort(shares[:, noise.sum(0).argmax()])[::-1][: max(1, len(noise) // 8)]
        return Figures(
            samples,
            noise.sum(0) / samples,
            spread,
            float(loudest.sum()),
            self._split.counts[self._role],
            _lowest_agreement(errors) if errors else None,
            errors.scorer.drop() if errors and errors.scorer else None,
        )

    def emulator_loss_db(self, plan: Plan) -> float:
        """What the target's emulator loses against the file, on a few samples. It is 0 for a target without one."""
        runtime, custom_ops = runtime_of(plan.options.target), plan.network.custom_ops
        if not (runtime.runs_here and runtime.most_samples):
            return 0
        model, references = saved(written(plan), self._path), self.meter.references[: runtime.most_samples]
        spelled, emulated = (
            worst_db(np.mean([self.meter.noise(own, runner.outputs(own.sample.feeds)) for own in references], 0))
            for runner in (runtime.quick_runner(model, custom_ops), runtime.runner(model, custom_ops))
        )
        return spelled - emulated if emulated < spelled else 0

    def _errors_for(self, goals: Goals) -> OutputErrors | None:
        if goals.min_agreement is None and goals.max_drop is None and goals.metric is None:
            return None
        return OutputErrors(self._forms, scorer_for(goals, self._split.inputs))

    def _other_references(self) -> Iterator[Reference]:
        kept = {reference.sample.numbers for reference in self.meter.references}
        if sum(map(len, kept)) < self._split.counts[self._role]:
            yield from (self._forms.run(piece) for piece in self._split.pieces(self._role) if piece.numbers not in kept)


def _lowest_agreement(errors: OutputErrors) -> float | None:
    return min((output.agreement for output in errors.results() if output.agreement is not None), default=None)
