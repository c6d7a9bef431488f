"""Gathers the evidence on changes: first on the original's real values, then where faults hide."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from bnfold.analysis.operators import LAYERS
from bnfold.pairing.diff import Change, Diff
from bnfold.pairing.distance import is_float
from bnfold.results import Comparison
from bnfold.runtime.engine import Missing, Values
from bnfold.verification.context import Context
from bnfold.verification.entry import is_affine, patch_side
from bnfold.verification.fitting import fit
from bnfold.verification.judge import Batch, Stimulus, Verdict, has_failed, has_passed, is_smooth, stronger
from bnfold.verification.synthetic import FAINT, LOUD, LOUD_FOR_AFFINE, Probes
from bnfold.verification.tables import check_tables

# One value can lie near zero by chance, and hide a wrong factor. A channel of fewer values gets several probes.
_ENOUGH_VALUES = 8
_DEEP_DRAWS = 2


@dataclass
class Findings:
    """What is known about one change that holds beyond one input of the model."""

    is_probed: bool = False
    # A fault or an untested case in an If's other branch or a table's other rows. Agreement elsewhere can't clear it.
    overruled: Verdict | None = None
    # It agreed on synthetic values, so it doesn't depend on the model's inputs.
    holds_for_any_values: bool = False
    # It did so at another size too.
    holds_at_any_size: bool = False


class Evidence:
    def __init__(self, context: Context, diff: Diff, findings: Mapping[Change, Findings]) -> None:
        self._context, self._diff, self._findings, self._probes = context, diff, findings, Probes(context, diff)

    def needs(self, change: Change) -> set[str]:
        """The tensors whose real values `gather` must be given."""
        entry = None if self._findings[change].is_probed else self._probes.entry_of(change)
        return {change.tensor, *change.leaves, *(entry.needs if entry else ())}

    def gather(self, changes: Sequence[Change], real: Stimulus) -> dict[Change, Verdict]:
        for change in changes:
            if change.tensor in self._diff.pairing.rescaled and change.tensor not in self._context.factors:
                self._fit(change, real.values)
        whole = Batch(self._context, self._diff, changes)
        verdicts = whole.judge(real)
        fresh = [each for each in changes if not self._findings[each].is_probed and not has_failed(verdicts[each])]
        for group, side in self._groups(fresh, real.values):
            batch = whole if group == changes else Batch(self._context, self._diff, group)
            self._probe(batch, side, real.values, verdicts)
        for change in fresh:
            self._findings[change].is_probed = True
            if not has_failed(verdicts[change]):
                self._findings[change].overruled = self._probe_choices(change, real.values)
        return {
            each: found if has_failed(found) else self._findings[each].overruled or found
            for each, found in verdicts.items()
        }

    def _fit(self, change: Change, real: Values) -> None:
        """On a patch if one will do, then on probes of the real size, and failing those on the real values."""
        entry = None if self._findings[change].is_probed else self._probes.entry_of(change)
        sides = (
            dict.fromkeys((patch_side(self._diff, change, entry, real, self._context.factors), None)) if entry else ()
        )
        sources: list[Callable[[float, int], Values]] = [
            partial(self._probes.values, [change], real, side, for_a_fit=True) for side in sides
        ]
        sources.append(lambda *_: real)
        for source in sources:
            if factors := fit(self._context, self._diff, change, source):
                self._context.factors[change.tensor] = factors
                return

    def _groups(self, changes: list[Change], real: Values) -> Iterator[tuple[list[Change], int | None]]:
        """Changes that can share their probes, and the side of a patch that suits them all, if one does."""
        groups: dict[object, list[tuple[Change, int | None]]] = defaultdict(list)
        for change in changes:
            if (entry := self._probes.entry_of(change)) and any(_can_be_probed(real[name]) for name in entry.free):
                side = patch_side(self._diff, change, entry, real, self._context.factors)
                kind = (is_affine(self._diff, change), side is None, _has_few_values(change, real))
                # A leaf that this change derives may be one that another makes up.
                groups[change if entry.steps or change.is_deep else kind].append((change, side))
        for members in groups.values():
            yield [change for change, _ in members], max(side or 0 for _, side in members) or None

    def _probe(self, batch: Batch, side: int | None, real: Values, verdicts: dict[Change, Verdict]) -> None:
        lacks_evidence = not all(isinstance(verdicts[change], Comparison) for change in batch.changes)
        found: dict[Change, Verdict] = {}
        for stimulus in self._stimuli(batch.changes, side, real, lacks_evidence):
            for change, verdict in batch.judge(stimulus).items():
                # Zeros can show a fault, but they excite nothing, so agreement on them is no evidence.
                if stimulus.amplitude or has_failed(verdict):
                    found[change] = stronger(found.get(change), verdict)
            if all(map(has_failed, found.values())):
                break
        agreed = [change for change, verdict in found.items() if has_passed(verdict)]
        for change in agreed:
            self._findings[change].holds_for_any_values = is_smooth(self._diff, change)
            self._findings[change].holds_at_any_size = bool(side)
        # Recheck at the real size before reporting a mismatch.
        if side and (others := [change for change in found if not self._findings[change].holds_at_any_size]):
            self._probe(Batch(self._context, self._diff, others), None, real, verdicts)
        for change in agreed if side else found:
            verdicts[change] = stronger(verdicts[change], found[change])

    def _stimuli(
        self, changes: Sequence[Change], side: int | None, real: Values, lacks_evidence: bool
    ) -> Iterator[Stimulus]:
        first = changes[0]
        affine = is_affine(self._diff, first)
        few_values = side is None and _has_few_values(first, real)
        draws = 1 if not few_values else _DEEP_DRAWS if first.is_deep else _ENOUGH_VALUES
        # An affine region is its weights and its bias. Loud values show the one, and real values the other.
        if affine:
            amplitudes = [1.0, *[LOUD_FOR_AFFINE] * draws] if lacks_evidence else [LOUD_FOR_AFFINE] * draws
        else:
            amplitudes = [*[1.0] * draws, LOUD, FAINT]
        for draw, amplitude in enumerate([*amplitudes, 0.0]):
            values = self._probes.values(changes, real, side, amplitude, draw)
            # On zeros a layer gives its bias. In some of many channels that nearly cancels, and is all rounding.
            only_bias = affine and not amplitude and not first.operators.isdisjoint(LAYERS)
            yield Stimulus(values, _in_words(amplitude), made_up=True, amplitude=amplitude, by_channel=not only_bias)

    def _probe_choices(self, change: Change, real: Values) -> Verdict | None:
        """Look at an If's other branch, and a table's other rows. None if all is well."""
        if change.operators.isdisjoint(("If", "Gather")) or any(isinstance(real[n], Missing) for n in change.leaves):
            return None
        batch, leaves = Batch(self._context, self._diff, [change]), {name: real[name] for name in change.leaves}
        ifs = [sum(step.op == "If" for step in region.steps) for region in (change.original, change.other)]
        inverted = Stimulus(leaves, "each If's other branch, with real values", made_up=True, invert_ifs=True)
        if ifs[0] == ifs[1] > 0 and has_failed(verdict := batch.judge(inverted)[change]):
            return verdict
        return check_tables(self._diff, batch, leaves, self._probes.entry_of(change))


def _can_be_probed(real: object) -> bool:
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
