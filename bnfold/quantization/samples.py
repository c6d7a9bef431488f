"""Splits the user's data into the samples that calibrate, those that choose, and those that are held out to judge."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, get_args

import numpy as np

from bnfold.data.batch import Batch
from bnfold.data.dataset import Dataset
from bnfold.data.inputs import Inputs
from bnfold.data.model_inputs import usual_image_size
from bnfold.data.other_sizes import dynamic_axes
from bnfold.errors import InputError
from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.dtypes import Array
from bnfold.graph.proto import text
from bnfold.measuring.trials import spread_over
from bnfold.wording import listed

Role = Literal["calibrate", "choose", "judge"]

# Its multiples, modulo 1, spread evenly, and in step with no order that the samples may have.
_GOLDEN_RATIO = (5**0.5 - 1) / 2
# More samples than these hardly change the ranges and the weights, or the search's choice, and they take time.
_MOST_TO_CALIBRATE, _MOST_TO_CHOOSE = 256, 2048
# The samples are fed in about this many pieces, which show how much samples differ.
_PIECES = 64
# How many bytes of inputs and outputs, and how many samples, stay in memory for the steps that run them repeatedly.
_KEPT_BYTES, _MOST_KEPT = 1 << 26, 512


def counts_by_role(samples: int, chooses: bool) -> dict[Role, int]:
    """A quarter judges, and another chooses if there is anything to choose. Of many samples, those get the rest too."""
    quarter = max(1, samples // 4)
    choose = quarter if chooses and samples > 3 else 0
    calibrate = min(samples - quarter - choose, _MOST_TO_CALIBRATE)
    choose = min((samples - calibrate) // 2, _MOST_TO_CHOOSE) if choose else 0
    return {"calibrate": calibrate, "choose": choose, "judge": samples - calibrate - choose}


def samples_to_give(judged: int, chooses: bool) -> int:
    return bisect_left(range(4 * judged + 1), judged, 1, key=lambda given: counts_by_role(given, chooses)["judge"])


class Split:
    """Gives each role as a list of the data set's indices."""

    def __init__(self, inputs: Inputs, dataset: Dataset, flow: Dataflow, chooses: bool) -> None:
        self.inputs, self.dataset, self._usual_size = inputs, dataset, usual_image_size(flow.model.proto)
        if len(dataset) < 2:
            found = "only one sample, or one batch that the model takes only as a whole"
            cause = f"--inputs gives {'samples that are all alike' if dataset.distinct < dataset.given else found}"
            raise InputError(f"{cause}, so none is left to judge on; give different ones, at best 64 or more")
        roles = _roles_of(len(dataset), counts_by_role(len(dataset.numbers(range(len(dataset)))), chooses))
        self.indices: dict[Role, list[int]] = {role: np.flatnonzero(roles == role).tolist() for role in get_args(Role)}
        self.counts = Counter({role: len(dataset.numbers(indices)) for role, indices in self.indices.items()})
        self._dynamic = list(dict.fromkeys(name for axes in dynamic_axes(flow, dataset.first) for name, _ in axes))

    def notes(self) -> Iterator[str]:
        if copies := self.dataset.given - self.counts.total():
            yield f"left out {copies} of the {self.dataset.given} samples, which are copies or near copies of others"
        names = defaultdict(list)
        for name in self._dynamic:
            names[self._sizes_in_words(name)].append(f"`{text(name)}`")
        for sizes, inputs in names.items():
            yield f"{listed(inputs)}: calibrated at the size {sizes}"

    def size_warnings(self) -> Iterator[str]:
        for name in self._dynamic:
            shapes = self.dataset.shapes[name]
            sides = {shape[start : start + 2] for shape in shapes for start in (1, 2) if len(shape) == 4}
            if self._usual_size and sides and self._usual_size not in sides:
                cause = f"`{text(name)}` was calibrated at {self._sizes_in_words(name)}"
                cure = "calibrate at the size that you deploy, since the ranges fit that size best"
                yield f"the model's metadata has imgsz {list(self._usual_size)}, but {cause}; {cure}"

    def _sizes_in_words(self, name: str) -> str:
        spans = [(min(sizes), max(sizes)) for sizes in zip(*self.dataset.shapes[name], strict=False)]
        return f"[{', '.join(f'{low} to {high}' if low < high else str(low) for low, high in spans)}]"

    def pieces(self, role: Role, indices: Sequence[int] | None = None, count: int = _PIECES) -> Iterator[Batch]:
        """A role's samples, or those of these indices, in batches of which the whole role has about `count`."""
        return self.dataset.batches(
            self.indices[role] if indices is None else indices, max(1, self.counts[role] // count)
        )

    def some(self, role: Role, most: int) -> list[int]:
        """Up to that many of a role's indices, spread evenly over the data."""
        return [self.indices[role][at] for at in spread_over(len(self.indices[role]), most)]

    def kept(self, role: Role, output_bytes: int) -> list[int]:
        """The indices of a role whose samples may stay in memory, each with outputs of that size."""
        item_bytes = (self.dataset.sample_bytes + output_bytes) * self.counts[role] // len(self.indices[role])
        return self.some(role, min(max(2, _KEPT_BYTES // max(1, item_bytes)), _MOST_KEPT))


def _roles_of(units: int, counts: dict[Role, int]) -> Array:
    """Multiples of the golden ratio spread each role evenly, also over data whose kinds repeat with some period."""
    share = units / sum(counts.values())
    choose, judge = int(counts["choose"] * share + 1e-9), max(1, round(counts["judge"] * share))
    judge = min(judge, units - choose - 1)
    ranks = (np.arange(units) * _GOLDEN_RATIO % 1).argsort().argsort()
    return np.repeat(list(counts), [units - choose - judge, choose, judge])[ranks]
