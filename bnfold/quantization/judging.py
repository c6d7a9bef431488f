"""Judges a plan's model on the held-out samples, as `compare` would."""

from math import floor
from pathlib import Path

from bnfold.comparison.steps import compare_models
from bnfold.model.io.write import saved
from bnfold.model.stored import Model
from bnfold.options import Progress
from bnfold.options.lossy import CompareOptions, Goals
from bnfold.quantization.plan import Plan
from bnfold.quantization.samples import Split
from bnfold.quantization.search import Search
from bnfold.quantization.writer import written
from bnfold.results.comparison import WORST_DB, CompareResult


class Judge:
    def __init__(self, original: Model, split: Split, progress: Progress) -> None:
        self._original, self._split, self._progress = original, split, progress

    def comparison(self, plan: Plan, goals: Goals, path: Path) -> CompareResult:
        """The model is written to `path`."""
        options = CompareOptions(plan.options.run, goals, plan.options.target, as_deployed=True)
        models, held_out = [self._original, saved(written(plan), path)], self._split.batches("judge")
        return compare_models(self._progress, models, options, held_out=(self._split.inputs, held_out))

    def accepting_goal(self, search: Search, plan: Plan, comparison: CompareResult, path: Path) -> float | None:
        """A --min-snr with which another run passes. A lower goal may lead to another model, which is judged too."""
        judged, goal = {plan.precise: comparison}, None
        while comparison.outputs and not any(output.problem for output in comparison.outputs):
            if goal is not None and comparison.worst_snr_db >= goal:
                return goal
            goal = floor(min(comparison.worst_snr_db, -WORST_DB))
            plan = search.best(Goals(goal))
            if plan.precise not in judged:
                judged[plan.precise] = self.comparison(plan, Goals(), path)
            comparison = judged[plan.precise]
        return None
