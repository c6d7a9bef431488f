"""Measures a plan's model in its target, on the samples of one role."""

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
    """Noise shows on the samples that stay in memory. A goal that counts changed answers takes them all."""

    def __init__(
        self, original: StagedRunner, setup: MeasuringSetup, split: Split, role: Role, output_bytes: int, folder: Path
    ) -> None:
        """`original` runs the original model, and may be called from several threads.

        `output_bytes` is the size of one sample's measured tensors.
        """
        self._original = original
        self._spreads: dict[str, float] | None = None
        self._setup, self._split, self._role, self._path = setup, split, role, folder / "candidate.onnx"
        kept = split.kept(role, output_bytes)
        self._others = sorted(set(split.indices[role]).difference(kept))
        self.references = list(in_threads(self._reference, split.pieces(role, kept)))

    @cached_property
    def meter(self) -> NoiseMeter:
        return NoiseMeter(self.references)

    def require_measurable(self, goals: Goals) -> None:
        """Scores the original against itself, so that a bad output, bad labels or a bad metric show before any work."""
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
        runner = quick_runner(plan.options.rules, saved(written(plan), self._path), plan.network.custom_ops)
        errors, samples = OutputErrors(self._setup, scorer_for(goals, self._split.inputs), GROUPS), 0
        for reference in self._references_for(goals):
            errors.add(reference, runner.outputs(reference.batch.feeds))
            samples += reference.batch.count
        return Figures([*errors.results()], errors.scorer.drop() if errors.scorer else None, samples, errors.levels())

    def spreads(self, plan: Plan) -> dict[str, float]:
        """How much each part's noise differs between samples. The first plan's figures serve for later ones too."""
        if self._spreads is None:
            self._spreads = self.figures(plan, Goals()).spreads
        return self._spreads

    def emulator_loss_db(self, plan: Plan) -> float:
        """What the target's emulator loses against the file, on a few samples. It is 0 for a target without one."""
        target, custom_ops = plan.options.rules, plan.network.custom_ops
        if not (target.supports_this_platform and target.emulated_samples):
            return 0
        model, references = saved(written(plan), self._path), self.references[: target.emulated_samples]
        spelled, emulated = (
            worst_db(np.mean([self.meter.noise(known, runner.outputs(known.batch.feeds)) for known in references], 0))
            for runner in (quick_runner(target, model, custom_ops), runner_in(target, model, custom_ops))
        )
        return spelled - emulated if emulated < spelled else 0

    def _references_for(self, goals: Goals) -> Iterator[Reference]:
        others = self._split.pieces(self._role, self._others if goals.count_answers else [])
        return chain(self.references, in_threads(self._reference, others))

    def _reference(self, batch: Batch) -> Reference:
        reference = self._setup.reference(batch, self._original.values_of(batch.feeds, self._setup.watched))
        for name, values in reference.outputs.items():
            if is_float(values) and np.isnan(values).any():
                cause = f"the original gives NaN in `{text(name)}` on {batch.kind}"
                other_cure = ", or leave that output out with --ignore-output" if self._setup.names[1:] else ""
                raise InputError(f"{cause}; prepare the data as the model expects it{other_cure}")
        return reference
