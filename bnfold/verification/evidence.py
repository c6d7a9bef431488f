"""Tests each change: first on real values, then on synthetic ones, which cover cases that ordinary inputs miss."""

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

# A channel with fewer values than this gets several draws. One random value in 12 is below a tenth of its scale, which
# can hide a wrong factor. The chance that 8 values all are is about 1 in 10^9.
_ENOUGH_VALUES = 8
# In a region of several layers, one wrong weight affects many results, so this many draws are enough.
_DEEP_DRAWS = 2
# The total size of the inputs in one search for a counterexample, which limits its time. Fewer large inputs are needed,
# since an image tries each unit at many positions.
_SEARCHED_BYTES = 1 << 27


@dataclass
class Findings:
    """What is known about one change, carried over from one model input to the next."""

    # Whether the synthetic tests have run. They are needed only once.
    is_tested: bool = False
    # A failure or an unchecked case in an inactive unit, or in an If's other branch. It overrides any pass.
    overriding_verdict: Verdict | None = None
    # Whether the regions are continuous and agreed on synthetic values, so that other input values would add nothing.
    holds_for_any_values: bool = False
    # Whether they agreed on synthetic images of another size, so that other input sizes would add nothing.
    holds_at_any_size: bool = False
    reach: Reach | None = None

    @property
    def is_open(self) -> bool:
        """Whether another model input could still add evidence."""
        return not self.holds_at_any_size or bool(self.reach and self.reach.is_open)


class Evidence:
    """Runs every test that a change needs, and records what they show in its `Findings`."""

    def __init__(self, context: Context, diff: Diff, findings: Mapping[Change, Findings]) -> None:
        self._context = context
        self._diff = diff
        self._findings = findings
        self._synthetic = SyntheticInputs(context, diff)

    def needs(self, change: Change) -> set[str]:
        """The tensors whose real values `gather` must be given."""
        findings = self._findings[change]
        is_done = findings.is_tested and not (findings.reach and findings.reach.is_open)
        boundary = None if is_done else self._synthetic.boundary_of(change)
        return {change.tensor, *change.leaves, *(boundary.needs if boundary else ())}

    def gather(self, whole: ChangeBatch, real: TestInput, results: Results | None) -> Verdicts:
        """Judge the batch `whole` on one real input, and run the synthetic tests on any change that hasn't had them.

        `results` are the batch's results on that input, if they are already known.
        """
        changes = whole.changes
        for change in changes:
            if change.tensor in self._diff.pairing.rescaled and change.tensor not in self._context.factors:
                self._fit(change, real.values)
        verdicts = whole.judge(real, results)
        untested = (change for change in changes if not self._findings[change].is_tested)
        to_test = [change for change in untested if not has_failed(verdicts[change])]
        for group, patch in self._groups(to_test, real.values):
            batch = whole if group == changes else ChangeBatch(self._context, self._diff, group)
            self._test_synthetic(batch, patch, real.values, verdicts)
            passed = [change for change in group if has_passed(verdicts[change])]
            self._test_inactive_units(passed, patch, real.values)
        for change in changes:
            if not has_failed(verdicts[change]):
                verdicts[change] = self._test_differences(change, real.values, verdicts[change])
        for change in to_test:
            self._findings[change].is_tested = True
            if not (has_failed(verdicts[change]) or self._findings[change].overriding_verdict):
                self._findings[change].overriding_verdict = self._test_other_branches(change, real.values)
        return {
            change: verdict if has_failed(verdict) else self._findings[change].overriding_verdict or verdict
            for change, verdict in verdicts.items()
        }

    def _fit(self, change: Change, real: Values) -> None:
        """Fit the per-channel factors of an equalized tensor, and store them in the context.

        It tries small synthetic images, then synthetic values of the real size, then the real values, until one works.
        """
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
        """Group the changes that can share synthetic inputs.

        Each group comes with the size of the small images to test it on, or with None if it needs the real size.
        """
        groups: dict[object, list[tuple[Change, Patch | None]]] = defaultdict(list)
        for change in changes:
            boundary = self._synthetic.boundary_of(change)
            if boundary and any(_can_be_replaced(real[name]) for name in boundary.free):
                patch = patch_for(self._diff, change, boundary, real, self._context.factors)
                size = patch if patch is None or patch.real_width else "any side"
                kind = (is_affine(self._diff, change), may_tie(change), size, _has_few_values(change, real))
                # A change whose leaves are computed from earlier tensors runs alone, since another change might give
                # those leaves random values.
                groups[change if boundary.steps or change.is_deep else kind].append((change, patch))
        for members in groups.values():
            yield [change for change, _ in members], max((patch for _, patch in members if patch), default=None)

    def _test_synthetic(self, batch: ChangeBatch, patch: Patch | None, real: Values, verdicts: Verdicts) -> None:
        """Test a batch on random values of several amplitudes, and update `verdicts` and the findings."""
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
        # On a patch only agreement counts, since the other changes were just rechecked.
        settled = agreed if patch else list(found)
        for change in settled:
            verdicts[change] = stronger(verdicts[change], found[change])

    def _test_inactive_units(self, changes: list[Change], patch: Patch | None, real: Values) -> None:
        """Test the weights of neurons whose activation is zero, by making the activation leaky in both regions."""
        if changes := list(filter(may_hide_units, changes)):
            batch = ChangeBatch(self._context, self._diff, changes)
            found: Verdicts = {}
            for draw in range(_DEEP_DRAWS):
                values = self._synthetic.values(changes, real, patch, 1.0, draw)
                verdicts = batch.judge(TestInput(values, _amplitude_in_words(1), synthetic=True, edit=with_a_slope))
                found |= {change: verdict for change, verdict in verdicts.items() if has_failed(verdict)}
            for change in found:
                self._findings[change].overriding_verdict = self._search_inactive_units(change, real)

    def _search_inactive_units(self, change: Change, real: Values) -> Verdict:
        """Search for a counterexample: values that activate a neuron in which the models differ.

        The values are sparse, since a neuron turns on if one value with a positive weight is large and the rest are
        zero.
        """
        batch = ChangeBatch(self._context, self._diff, [change])
        rng = np.random.default_rng(self._context.options.run.seed)
        zeros = self._synthetic.values([change], real, None, 0.0, 0)
        boundary = self._synthetic.boundary_of(change)
        assert boundary
        draws = SEARCHED_INPUTS // (1 + SEARCHED_INPUTS * total_bytes(zeros.values()) // _SEARCHED_BYTES)
        for draw in range(draws):
            amplitude = LARGE ** rng.random()
            dense = self._synthetic.values([change], real, None, amplitude, draw)
            sparse = dict(sparse_versions({name: dense[name] for name in boundary.free}, zeros, rng))
            values = self._synthetic.values([change], real, None, amplitude, draw, given=sparse)
            verdict = batch.judge(TestInput(values, "sparse random values", True, amplitude=amplitude))[change]
            if has_failed(verdict):
                return verdict
        return unchecked(
            self._diff, change, "the models differ in a unit whose activation was zero on every input tried"
        )

    def _test_inputs(
        self, changes: Sequence[Change], patch: Patch | None, real: Values, lacks_evidence: bool
    ) -> Iterator[TestInput]:
        """Yield the synthetic inputs for a group of changes: random values of several amplitudes, and then zeros."""
        first = changes[0]
        affine = is_affine(self._diff, first)
        if patch is None and _has_few_values(first, real):
            draws = _DEEP_DRAWS if first.is_deep else _ENOUGH_VALUES
        else:
            draws = 1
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
            yield TestInput(
                values, _amplitude_in_words(amplitude), synthetic=True, amplitude=amplitude, by_channel=not only_bias
            )

    def _test_differences(self, change: Change, real: Values, verdict: Verdict) -> Verdict:
        """Test the differences that show only on certain values, such as a changed threshold.

        Records which ones the real values test. On a change's first input, it also tries values chosen to test them.
        Returns the failure if it finds one, and otherwise `verdict`.
        """
        findings = self._findings[change]
        findings.reach = findings.reach or Reach(self._context, self._diff, change, self._synthetic)
        findings.reach.observe(real)
        return verdict if findings.is_tested else findings.reach.counterexample(real) or verdict

    def _test_other_branches(self, change: Change, real: Values) -> Verdict | None:
        """Run both regions with each If's condition inverted. Returns the verdict if that fails, and otherwise None."""
        if not can_swap_branches(change) or first_missing(real[name] for name in change.leaves):
            return None
        leaves = {name: real[name] for name in change.leaves}
        inverted = TestInput(
            leaves, "real values (with each If taking its other branch)", synthetic=True, edit=with_the_other_branch
        )
        verdict = ChangeBatch(self._context, self._diff, [change]).judge(inverted)[change]
        return verdict if has_failed(verdict) else None


def _can_be_replaced(real: object) -> bool:
    """Whether synthetic values can take the place of this value."""
    return is_float(real) or isinstance(real, Missing)


def _has_few_values(change: Change, real: Values) -> bool:
    """Whether each channel of the changed tensor has too few values for one draw to be a reliable test."""
    result = real[change.tensor]
    if not is_float(result):
        return False
    channels = result.shape[change.channel_axis] if result.ndim > 1 else result.size
    return bool(result.size < _ENOUGH_VALUES * channels)


def _amplitude_in_words(amplitude: float) -> str:
    if amplitude in (0, 1):
        return "random values" if amplitude else "zeros"
    return f"{'large' if amplitude > 1 else 'small'} random values (scale {amplitude:.3g})"
