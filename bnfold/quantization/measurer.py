"""Measures a plan's model in its target, on the calibration, validation or test samples."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from bnfold.data.batch import Batch
from bnfold.errors import InputError
from bnfold.graph.dtypes import is_float
from bnfold.graph.io.write import saved
from bnfold.graph.proto import text
from bnfold.measuring.goals import Figures, no_classes_error
from bnfold.measuring.options import Goals
from bnfold.measuring.outputs import GROUPS, OutputErrors
from bnfold.measuring.reference import MeasuringSetup, Reference
from bnfold.measuring.scores import scorer_for
from bnfold.measuring.trials import NoiseMeter, worst_db
from bnfold.quantization.calibration import in_threads
from bnfold.quantization.plan import Plan
from bnfold.quantization.samples import Role, Split
from bnfold.quantization.writer import written
from bnfold.runtime.runners import StagedRunner
from bnfold.targets.runners import quick_runner, runner_in
from bnfold.wording import listed, quoted


class Measurer:
    """Compares a plan's model with the original, on either the calibration, the validation or the test samples.

    SNR is measured on as many samples as fit in memory. Goals on predictions, such as --max-drop, use all the samples.
    `original` runs the original model, and is called from several threads. `output_bytes` is the memory needed to keep
    the original's results for one sample.
    """

    def __init__(
        self, original: StagedRunner, setup: MeasuringSetup, split: Split, role: Role, output_bytes: int, folder: Path
    ) -> None:
        self._original = original
        self._spreads: dict[str, float] | None = None
        self._setup = setup
        self._split = split
        self._role = role
        self._path = folder / "candidate.onnx"
        kept = split.kept(role, output_bytes)
        self._others = sorted(set(split.indices[role]).difference(kept))
        self.references = list(in_threads(self._reference, split.batches(role, kept)))

    @cached_property
    def meter(self) -> NoiseMeter:
        return NoiseMeter(self.references)

    def require_measurable(self, goals: Goals) -> None:
        """Raise InputError if the outputs, the labels or the user's metric can't be used to check the goals.

        It scores the original against itself, so the error comes before any time is spent on quantizing.
        """
        errors = OutputErrors(self._setup, scorer_for(goals, self._split.inputs))
        for reference in self._references_for(goals):
            errors.add(reference, reference.values)
        if fault := errors.unmeasurable("give other data with --inputs"):
            raise InputError(fault)
        if not any(level.signal for level in errors.levels()):
            names = listed(quoted(map(text, self._setup.names)))
            raise InputError(
                f"the output {names} is empty or zero on --inputs, so it can't be measured; give other data"
            )
        if errors.scorer:
            errors.scorer.drop()
        if goals.min_agreement is not None and all(output.agreement is None for output in errors.results()):
            raise no_classes_error()

    def figures(self, plan: Plan, goals: Goals) -> Figures:
        """Write a plan's model, run it on the samples, and return the measurements that the goals need."""
        runner = quick_runner(plan.options.rules, saved(written(plan), self._path), plan.network.custom_ops)
        errors = OutputErrors(self._setup, scorer_for(goals, self._split.inputs), GROUPS)
        samples = 0
        for reference in self._references_for(goals):
            errors.add(reference, runner.outputs(reference.batch.feeds))
            samples += reference.batch.count
        return Figures([*errors.results()], errors.scorer.drop() if errors.scorer else None, samples, errors.levels())

    def spreads(self, plan: Plan) -> dict[str, float]:
        """The relative standard deviation of the noise across samples, for each output or slice of an output.

        It is measured for the first plan only, and reused for later plans.
        """
        if self._spreads is None:
            self._spreads = self.figures(plan, Goals()).spreads
        return self._spreads

    def emulator_loss_db(self, plan: Plan) -> float:
        """How much lower the SNR is in the target's emulator than in onnxruntime, or 0 if it has no emulator."""
        target, custom_ops = plan.options.rules, plan.network.custom_ops
        if not (target.supports_this_platform and target.emulated_samples):
            return 0
        model = saved(written(plan), self._path)
        references = self.references[: target.emulated_samples]
        unoptimized, emulated = (
            worst_db(np.mean([self.meter.noise(known, runner.outputs(known.batch.feeds)) for known in references], 0))
            for runner in (quick_runner(target, model, custom_ops), runner_in(target, model, custom_ops))
        )
        return unoptimized - emulated if emulated < unoptimized else 0

    def _references_for(self, goals: Goals) -> Iterator[Reference]:
        others = self._split.batches(self._role, self._others if goals.count_answers else [])
        return chain(self.references, in_threads(self._reference, others))

    def _reference(self, batch: Batch) -> Reference:
        """Run the original on a batch. Raises InputError if an output has a NaN."""
        reference = self._setup.reference(batch, self._original.values_of(batch.feeds, self._setup.watched))
        for name, values in reference.outputs.items():
            if is_float(values) and np.isnan(values).any():
                cause = f"the original gives NaN in `{text(name)}` on {batch.kind}"
                alternative = ", or leave that output out with --ignore-output" if self._setup.names[1:] else ""
                raise InputError(f"{cause}; prepare the data as the model expects it{alternative}")
        return reference
