"""Gathers the evidence on changes: first on the original's real values, then where faults hide."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from math import ceil

import numpy as np

from bnfold.analysis.operators import LAYERS
from bnfold.pairing.diff import Change, Diff
from bnfold.pairing.distance import is_float
from bnfold.results import Comparison
from bnfold.runtime.engine import Missing, Values
from bnfold.verification.context import Context
from bnfold.verification.fitting import fit
from bnfold.verification.judge import Batch, Stimulus, Verdict, has_failed, is_smooth, stronger, unchecked
from bnfold.verification.synthetic import FAINT, LOUD, LOUD_FOR_AFFINE, Entry, Probes, entry_of, is_affine, patch_side
from bnfold.verification.tables import rows_to_read, stray_rows
from bnfold.wording import counted

# One value can lie near zero by chance, and hide a wrong factor. A channel of fewer values gets several probes.
_ENOUGH_VALUES = 8
_DEEP_DRAWS = 2
_ROWS_AT_ONCE = 2048
_MAX_LOOKUPS = 1024


class Evidence:
    """For the changes of one pair of graphs. It remembers what it has probed, so that no input repeats that."""

    def __init__(self, context: Context, diff: Diff) -> None:
        self._context, self._diff, self._probes = context, diff, Probes(context, diff)
        self._entry_of = cache(lambda change: entry_of(diff, change))
        self._probed: set[Change] = set()
        # A fault or a blind spot among a change's choices, which agreement on any input leaves standing.
        self._overruled: dict[Change, Verdict] = {}
        # Changes that agreed on made-up values, and so owe nothing to the model's inputs...
        self.holds_for_any_values: set[Change] = set()
        # ...and those that did so at another size too.
        self.holds_at_any_size: set[Change] = set()

    def needs(self, change: Change) -> set[str]:
        """The tensors whose real values `gather` must be given."""
        entry = None if change in self._probed else self._entry_of(change)
        return {change.tensor, *change.leaves, *(entry.needs if entry else ())}

    def gather(self, changes: Sequence[Change], real: Stimulus) -> dict[Change, Verdict]:
        for change in changes:
            if change.tensor in self._diff.rescaling.names and change.tensor not in self._diff.rescaling.factors:
                self._fit(change, real.values)
        whole = Batch(self._context, self._diff, changes)
        verdicts = whole.judge(real)
        fresh = [change for change in changes if change not in self._probed and not has_failed(verdicts[change])]
        self._probed.update(fresh)
        for group, side in self._groups(fresh, real.values):
            batch = whole if group == changes else Batch(self._context, self._diff, group)
            self._probe(batch, side, real.values, verdicts)
        for change in fresh:
            if not has_failed(verdicts[change]) and (found := self._probe_choices(change, real.values)):
                self._overruled[change] = found
        overruled = (change for change in changes if change in self._overruled and not has_failed(verdicts[change]))
        return verdicts | {change: self._overruled[change] for change in overruled}

    def _fit(self, change: Change, real: Values) -> None:
        """On a patch if one will do, then on probes of the real size, and failing those on the real values."""
        entry = None if change in self._probed else self._entry_of(change)
        sides = dict.fromkeys((patch_side(self._diff, change, entry, real), None)) if entry else ()
        sources: list[Callable[[float, int], Values]] = [
            partial(self._made_up, [change], real, side, for_a_fit=True) for side in sides
        ]
        sources.append(lambda *_: real)
        for source in sources:
            if factors := fit(self._context, self._diff, change, source):
                self._diff.rescaling.factors[change.tensor] = factors
                return

    def _groups(self, changes: list[Change], real: Values) -> Iterator[tuple[list[Change], int | None]]:
        """Changes that can share their probes, and the side of a patch that suits them all, if one does."""
        groups: dict[object, list[tuple[Change, int | None]]] = defaultdict(list)
        for change in changes:
            if (entry := self._entry_of(change)) and any(_can_be_probed(real[name]) for name in entry.free):
                side = patch_side(self._diff, change, entry, real)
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
        agreed = [change for change, verdict in found.items() if isinstance(verdict, Comparison) and verdict.passed]
        self.holds_for_any_values.update(change for change in agreed if is_smooth(self._diff, change))
        if side:
            self.holds_at_any_size.update(agreed)
            # The model may never meet a patch's size, so a patch is no witness.
            if others := [change for change in found if change not in self.holds_at_any_size]:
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
            kinds = [("unit noise", 1.0)] * lacks_evidence + [("loud noise", LOUD_FOR_AFFINE)] * draws
        else:
            kinds = [("unit noise", 1.0)] * draws + [("loud noise", LOUD), ("faint noise", FAINT)]
        for draw, (kind, amplitude) in enumerate([*kinds, ("zeros", 0.0)]):
            values = self._made_up(changes, real, side, amplitude, draw)
            # On zeros a layer gives its bias. In some of many channels that nearly cancels, and is all rounding.
            only_bias = affine and not amplitude and not first.operators.isdisjoint(LAYERS)
            yield Stimulus(values, kind, made_up=True, amplitude=amplitude, by_channel=not only_bias)

    def _made_up(
        self,
        changes: Sequence[Change],
        real: Values,
        side: int | None,
        amplitude: float,
        draw: int,
        for_a_fit: bool = False,
    ) -> Values:
        entries = [entry for change in changes if (entry := self._entry_of(change))]
        values = {name: real[name] for entry in entries for name in entry.needs}
        affine = is_affine(self._diff, changes[0])
        for name in dict.fromkeys(name for entry in entries for name in entry.free):
            probe = self._probes.value(name, real[name], amplitude, draw, side, any_range=affine or for_a_fit)
            bounds = (
                None
                if affine or not self._diff.rescaling.names
                else self._diff.traits[1].bounds(self._diff.other, name)
            )
            values[name] = self._diff.rescaling.confined(name, probe, bounds, for_a_fit=for_a_fit)
        return values | self._derived(entries[0], changes[0], values)

    def _derived(self, entry: Entry, change: Change, values: Values) -> Values:
        wanted = [name for name in change.leaves if name not in entry.needs]
        context = self._context
        return context.engine.evaluate(self._diff.original, entry.steps, wanted, values, context.precision, True)

    def _probe_choices(self, change: Change, real: Values) -> Verdict | None:
        """Look at an If's other branch, and a table's other rows. None if all is well."""
        if change.operators.isdisjoint(("If", "Gather")) or any(isinstance(real[n], Missing) for n in change.leaves):
            return None
        batch, leaves = Batch(self._context, self._diff, [change]), {name: real[name] for name in change.leaves}
        ifs = [sum(step.op == "If" for step in region.steps) for region in (change.original, change.other)]
        if ifs[0] == ifs[1] > 0:
            inverted = Stimulus(leaves, "each If's other branch, with real values", made_up=True, invert_ifs=True)
            if has_failed(verdict := batch.judge(inverted)[change]):
                return verdict
        if stray := stray_rows(self._diff, change):
            return unchecked(
                self._diff, change, f"{counted(stray, 'row')} of its table differ, and no input is known to read them"
            )
        # Leaves that only one region reads may follow from the indices.
        same_leaves = (entry := self._entry_of(change)) is not None and not entry.steps
        for leaf, rows in rows_to_read(self._diff, change, real).items() if same_leaves else ():
            if found := self._read_rows(batch, Stimulus(leaves, "", made_up=True), leaf, rows):
                return found
        return None

    def _read_rows(self, batch: Batch, real: Stimulus, leaf: str, rows: np.ndarray) -> Verdict | None:
        """None if the two regions agree on all of the rows."""
        (change,), shape = batch.changes, np.shape(real.values[leaf])

        def judged(indices: np.ndarray, shape: tuple[int, ...]) -> Verdict:
            span = f"row {indices[0]}" if len(indices) == 1 else f"rows from {indices[0]} to {indices[-1]}"
            values = real.values | {leaf: np.resize(indices, shape)}
            return batch.judge(replace(real, values=values, description=f"a table's {span}"))[change]

        # A larger batch takes fewer runs. The model may never meet one, so only its agreement counts.
        size = int(np.prod(shape))
        copies = min(_ROWS_AT_ONCE, len(rows)) // size if shape and not change.is_deep else 0
        lookups = 0
        for many in np.array_split(rows, ceil(len(rows) / (copies * size or len(rows)))):
            at_once = judged(many, (copies * shape[0], *shape[1:])) if copies > 1 else None
            if isinstance(at_once, Comparison) and at_once.passed:
                continue
            for start in range(0, len(many), size):
                if (lookups := lookups + 1) > _MAX_LOOKUPS:
                    return unchecked(
                        self._diff, change, f"{len(rows)} rows of its table differ, too many to read one by one"
                    )
                if has_failed(found := judged(many[start : start + size], shape)):
                    return found
        return None


def _can_be_probed(real: object) -> bool:
    return is_float(real) or isinstance(real, Missing)


def _has_few_values(change: Change, real: Values) -> bool:
    result = real[change.tensor]
    if not is_float(result):
        return False
    channels = result.shape[change.channel_axis] if result.ndim > 1 else result.size
    return bool(result.size < _ENOUGH_VALUES * channels)
