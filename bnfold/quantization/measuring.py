"""Measures a plan's model in its target, on samples that are in memory, and how far other samples may differ."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log10
from pathlib import Path

import numpy as np

from bnfold.comparison.outputs import OutputErrors, OutputForms, Reference
from bnfold.comparison.sensitivity import NoiseMeter, worst_db
from bnfold.errors import InputError
from bnfold.inputs.data import Sample
from bnfold.model.dtypes import Array
from bnfold.model.io.write import saved
from bnfold.model.proto import text
from bnfold.pairing.distance import is_float
from bnfold.quantization.plan import Plan
from bnfold.quantization.writer import written
from bnfold.runtime.runners import FileRunner

# Standard errors. A figure falls short by more about once in 40 times.
_DEVIATIONS = 2


@dataclass(frozen=True)
class Figures:
    """`noise` has a value for each part of the outputs, and `errors` its standard error, as a share of it."""

    samples: int
    noise: Array
    errors: Array
    agreement: float
    # The share of the worst part's noise that the worst eighth of the samples causes.
    concentration: float

    @property
    def snr_db(self) -> float:
        return worst_db(self.noise)

    @property
    def uncertainty_db(self) -> float:
        return 10 * log10(1 + _DEVIATIONS * self.errors[self.noise.argmax()])

    def assured_db(self, others: int) -> float:
        """What that many other samples will reach too."""
        return worst_db(self.noise * (1 + _DEVIATIONS * self.errors * (1 + self.samples / others) ** 0.5))

    def assured_agreement(self, others: int) -> float:
        share = self.agreement
        return float(share - _DEVIATIONS * (share * (1 - share) * (1 / self.samples + 1 / others)) ** 0.5)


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
    def __init__(self, forms: OutputForms, references: Sequence[Reference], folder: Path) -> None:
        self._forms, self._meter, self._path = forms, meter_for(forms, references), folder / "candidate.onnx"

    def figures(self, plan: Plan) -> Figures:
        runner = FileRunner(saved(written(plan), self._path), plan.network.custom_ops, optimize=True)
        references, errors, by_piece = self._meter.references, OutputErrors(self._forms), []
        for reference in references:
            results = runner.outputs(reference.sample.feeds)
            by_piece.append(self._meter.noise(reference, results) * reference.sample.count)
            if plan.options.goals.min_agreement is not None:
                errors.add(reference, results)
        noise, samples = np.array(by_piece), sum(reference.sample.count for reference in references)
        shares, signals = (values / values.sum(0).clip(np.finfo(float).tiny) for values in (noise, self._meter.signals))
        spread = np.sqrt(np.square(shares - signals).sum(0) * len(noise) / max(1, len(noise) - 1))
        loudest = np.sort(shares[:, noise.sum(0).argmax()])[::-1][: max(1, len(noise) // 8)]
        agreement = min((output.agreement for output in errors.results() if output.agreement is not None), default=1.0)
        return Figures(samples, noise.sum(0) / samples, spread, agreement, float(loudest.sum()))
