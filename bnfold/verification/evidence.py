"""Tests changes: first on the original's real values, then on synthetic values that ordinary inputs don't reach."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from bnfold.graph.analysis.operators import LAYERS
from bnfold.graph.dtypes import is_float
from bnfold.measuring.pairing.change import Change
from bnfold.measuring.pairing.diff import Diff
from bnfold.runtime.engine import Missing, Values, first_missing, total_bytes
from bnfold.verification.change_batch import ChangeBatch, Results, TestInput, is_smooth
from bnfold.verification.context import Context
from bnfold.verification.factor_fitting import fit
from bnfold.verification.probes.boundary_inputs import Patch, is_affine, may_tie, patch_for
from bnfold.verification.probes.branches import can_swap_branches, with_the_other_branch
from bnfold.verification.probes.inactive_units import SEARCHED_INPUTS, may_hide_units, sparse_versions, with_a_slope
from bnfold.verification.probes.reach import Reach
from bnfold.verification.probes.synthetic_inputs import LARGE, LARGE_FOR_AFFINE, SMALL, SyntheticInputs
from bnfold.verification.result import Comparison
from bnfold.verification.verdicts import Verdict, Verdicts, has_failed, has_passed, stronger, unchecked

# A random value is below a tenth of its scale once in 12 times, and then hides a wrong factor. That happens to all of 8
# values once in 10^9 times, so smaller channels get several draws.
_ENOUGH_VALUES = 8
# In a region of several layers, a wrong unit reaches many results, so fewer draws show it.
_DEEP_DRAWS = 2
# A limit on time, for the inputs of one search. A large input, such as an image, tries each unit in many places.
_SEARCHED_BYTES = 1 << 27


@dataclass
class Findings:
    """What is known about one change that holds beyond one input of the model."""

    is_tested: bool = False
    # A fault or an untested case in an inactive unit or an If's other branch. Agreement elsewhere can't clear it.
    overruled: Verdict | None = None
    # It agreed on synthetic values, so it doesn't depend on the model's inputs.
    holds_for_any_values: bool = False
    # It did so at another size too.
    holds_at_any_size: bool = False
    reach: Reach | None = None

    @property
    def is_open(self) -> bool:
        """Whether another input of the model could still tell something."""
        return not self.holds_at_any_size or bool(self.reach and self.reach.is_open)


class Evidence:
    def __init__(self, context: Context, diff: Diff, findings: Mapping[Change, Findings]) -> None:
        self._context, self._diff, self._findings = context, diff, findings
        self._synthetic = SyntheticInputs(context, diff)

    def needs(self, change: Change) -> set[str]:
        """The tensors whose real values `gather` must be given."""
        findings = self._findings[change]
        is_done = findings.is_tested and not (findings.reach and findings.reach.is_open)
        boundary = None if is_done else self._synthetic.boundary_of(change)
        return {change.tensor, *change.leaves, *(boundary.needs if boundary else ())}

    def gather(self, whole: ChangeBatch, real: TestInput, results: Results | None) -> Verdicts:
        changes = whole.changes
        for change in changes:
            if change.tensor in self._diff.pairing.rescaled and change.tensor not in self._context.factors:
                self._fit(change, real.values)
        verdicts = whole.judge(real, results)
        untested = (change for change in changes if not self._findings[change].is_tested)
        fresh = [change for change in untested if not has_failed(verdicts[change])]
        for group, patch in self._groups(fresh, real.values):
            batch = whole if group == changes else ChangeBatch(self._context, self._diff, group)
            self._test_synthetic(batch, patch, real.values, verdicts)
            passed = [change for change in group if has_passed(verdicts[change])]
            self._test_inactive_units(passed, patch, real.values)
        for change in changes:
            if not has_failed(verdicts[change]):
                verdicts[change] = self._with_differences(change, real.values, verdicts[change])
        for change in fresh:
            self._findings[change].is_tested = True
            if not (has_failed(verdicts[change]) or self._findings[change].overruled):
                self._findings[change].overruled = self._test_other_branches(change, real.values)
        return {
            change: verdict if has_failed(verdict) else self._findings[change].overruled or verdict
            for change, verdict in verdicts.items()
        }

    def _fit(self, change: Change, real: Values) -> None:
        """Fit on a small image if possible, then on synthetic values of the real size, and last on the real values."""
        boundary = None if self._findings[change].is_tested else self._synthetic.boundary_of(change)
        sources: list[Callable[[float, int], Values]] = []
        if boundary:
            for patch in dict.fromkeys((patch_for(self._diff, change, boundary, real, self._context.factors), None)):
                sources.append(partial(self._synthetic.values, [change], real, patch, for_a_fit=True))
        sources.append(lambda *_: real)
        for source in sources:
            if factors := fit(self._context, self._diff, change, source):
                self._context.factors[change.tensor] = factors
                return

    def _groups(self, changes: list[Change], real: Values) -> Iterator[tuple[list[Change], Patch | None]]:
        """Changes that can share synthetic inputs, and the small images that suit them all, if any."""
        groups: dict[object, list[tuple[Change, Patch | None]]] = defaultdict(list)
        for change in changes:
            boundary = self._synthetic.boundary_of(change)
            if boundary and any(_can_be_replaced(real[name]) for name in boundary.free):
                patch = patch_for(self._diff, change, boundary, real, self._context.factors)
                size = patch if patch is None or patch.real_width else "any side"
                kind = (is_affine(self._diff, change), may_tie(change), size, _has_few_values(change, real))
                # A change that derives its leaves runs alone, since another may replace those leaves.
                groups[change if boundary.steps or change.is_deep else kind].append((change, patch))
        for members in groups.values():
            yield [change for change, _ in members], max((patch for _, patch in members if patch), default=None)

    def _test_synthetic(self, batch: ChangeBatch, patch: Patch | None, real: Values, verdicts: Verdicts) -> None:
        lacks_evidence = not all(isinstance(verdicts[change], Comparison) for change in batch.changes)
        found: Verdicts = {}
        for test_input in self._test_inputs(batch.changes, patch, real, lacks_evidence):
            for change, verdict in batch.judge(test_input).items():
                # Zeros can show a fault, but they don't test the weights, so agreement on them is no evidence.
                if test_input.amplitude or has_failed(verdict):
                    found[change] = stronger(found.get(change), verdict)
            if all(map(has_failed, found.values())):
                break
        agreed = [change for change, verdict in found.items() if has_passed(verdict)]
        for change in agreed:
            self._findings[change].holds_for_any_values = is_smooth(self._diff, change)
            self._findings[change].holds_at_any_size = patch is not None
        # Recheck at the real size before reporting a mismatch.
        if patch and (others := [change for change in found if not self._findings[change].holds_at_any_size]):
            self._test_synthetic(ChangeBatch(self._context, self._diff, others), None, real, verdicts)
        for change in agreed if patch else found:
            verdicts[change] = stronger(verdicts[change], found[change])

    def _test_inactive_units(self, changes: list[Change], patch: Patch | None, real: Values) -> None:
        if changes := list(filter(may_hide_units, changes)):
            batch, found = ChangeBatch(self._context, self._diff, changes), dict[Change, Verdict]()
            for draw in range(_DEEP_DRAWS):
                values = self._synthetic.values(changes, real, patch, 1.0, draw)
                verdicts = batch.judge(TestInput(values, _in_words(1), synthetic=True, edit=with_a_slope))
                found |= {change: verdict for change, verdict in verdicts.items() if has_failed(verdict)}
            for change in found:
                self._findings[change].overruled = self._counterexample(change, real)

    def _counterexample(self, change: Change, real: Values) -> Verdict:
        """A unit with a positive weight is on if that weight's input is large, and the others are zero."""
        batch, rng = (
            ChangeBatch(self._context, self._diff, [change]),
            np.random.default_rng(self._context.options.run.seed),
        )
        zeros, boundary = self._synthetic.values([change], real, None, 0.0, 0), self._synthetic.boundary_of(change)
        assert boundary
        for draw in range(SEARCHED_INPUTS // (1 + SEARCHED_INPUTS * total_bytes(zeros.values()) // _SEARCHED_BYTES)):
            amplitude = LARGE ** rng.random()
            dense = self._synthetic.values([change], real, None, amplitude, draw)
            sparse = dict(sparse_versions({name: dense[name] for name in boundary.free}, zeros, rng))
            values = self._synthetic.values([change], real, None, amplitude, draw, given=sparse)
            verdict = batch.judge(TestInput(values, "sparse random values", True, amplitude=amplitude))[change]
            if has_failed(verdict):
                return verdict
        return unchecked(self._diff, change, "it differs in a unit that no input turned on")

    def _test_inputs(
        self, changes: Sequence[Change], patch: Patch | None, real: Values, lacks_evidence: bool
    ) -> Iterator[TestInput]:
        first = changes[0]
        affine = is_affine(self._diff, first)
        few_values = patch is None and _has_few_values(first, real)
        draws = 1 if not few_values else _DEEP_DRAWS if first.is_deep else _ENOUGH_VALUES
        # In an affine region, large values test the weights, and real values test the bias.
        if affine:
            amplitudes = [1.0, *[LARGE_FOR_AFFINE] * draws] if lacks_evidence else [LARGE_FOR_AFFINE] * draws
        elif may_tie(first):
            amplitudes = [1.0] * _ENOUGH_VALUES
        else:
            amplitudes = [*[1.0] * draws, LARGE, SMALL]
        for draw, amplitude in enumerate([*amplitudes, 0.0]):
            values = self._synthetic.values(changes, real, patch, amplitude, draw)
            # On zeros a layer gives only its bias. That can nearly cancel in a channel, so compare the whole tensor.
            only_bias = affine and not amplitude and not first.operators.isdisjoint(LAYERS)
            yield TestInput(values, _in_words(amplitude), synthetic=True, amplitude=amplitude, by_channel=not only_bias)

    def _with_differences(self, change: Change, real: Values, verdict: Verdict) -> Verdict:
        """Note which differences the real values reach. The first time, also test the values that reach the others."""
        findings = self._findings[change]
        findings.reach = findings.reach or Reach(self._context, self._diff, change, self._synthetic)
        findings.reach.observe(real)
        return verdict if findings.is_tested else findings.reach.counterexample(real) or verdict

    def _test_other_branches(self, change: Change, real: Values) -> Verdict | None:
        """Test each If's other branch. None if they agree."""
        if not can_swap_branches(change) or first_missing(real[name] for name in change.leaves):
            return None
        leaves = {name: real[name] for name in change.leaves}
        inverted = TestInput(
            leaves, "each If's other branch, with real values", synthetic=True, edit=with_the_other_branch
        )
        verdict = ChangeBatch(self._context, self._diff, [change]).judge(inverted)[change]
        return verdict if has_failed(verdict) else None


def _can_be_replaced(real: object) -> bool:
    return is_float(real) or isinstance(real, Missing)


def _has_few_values(change: Change, real: Values) -> bool:
    result = real[change.tensor]
    if not is_float(result):
        return False
    channels = result.shape[change.channel_axis] if result.ndim > 1 else result.size
    return bool(result.size < _ENOUGH_VALUES * channels)


def _in_words(amplitude: float) -> str:
    if amplitude in (0, 1):
        return "random values" if amplitude else "zeros"
    return f"{'large' if amplitude > 1 else 'small'} random values (scale {amplitude:.3g})"
