"""Splits the user's data into calibration, validation and test samples.

Ranges and weights are fitted to the calibration samples. The search chooses among plans on the validation samples. The
test samples are held out for the final verdict.
"""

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

Role = Literal["calibration", "validation", "test"]

# Multiples of this number, modulo 1, spread evenly and don't align with any periodic order in the data.
_GOLDEN_RATIO = (5**0.5 - 1) / 2
# More calibration or validation samples than these cost time, and hardly change the result.
_MOST_CALIBRATION_SAMPLES, _MOST_VALIDATION_SAMPLES = 256, 2048
# A role's samples are fed in about this many batches, so that the variation between samples can be measured.
_BATCHES = 64
# Limits on the bytes (inputs and outputs) and the number of samples that are kept in memory for repeated runs.
_KEPT_BYTES, _MOST_KEPT = 1 << 26, 512


def counts_by_role(samples: int, needs_validation: bool) -> dict[Role, int]:
    """How many samples each role gets: a quarter for testing, a quarter for validation, and half for calibration.

    If no validation is needed, its quarter goes to calibration. The calibration and validation sets have maximum sizes.
    Calibration's surplus is shared between validation and testing, and validation's goes to testing.
    """
    quarter = max(1, samples // 4)
    validation = quarter if needs_validation and samples > 3 else 0
    calibration = min(samples - quarter - validation, _MOST_CALIBRATION_SAMPLES)
    validation = min((samples - calibration) // 2, _MOST_VALIDATION_SAMPLES) if validation else 0
    return {"calibration": calibration, "validation": validation, "test": samples - calibration - validation}


def total_samples_needed(test_samples: int, needs_validation: bool) -> int:
    """How many samples the user must supply in total, so that `test_samples` of them are used for testing."""
    return bisect_left(
        range(4 * test_samples + 1), test_samples, 1, key=lambda given: counts_by_role(given, needs_validation)["test"]
    )


class Split:
    """The data set, divided into three roles: calibration, validation and test.

    `indices` has each role's items in the data set, and `counts` its number of samples. An item is one sample, or one
    whole batch if the model's batches can't be split.
    """

    def __init__(self, inputs: Inputs, dataset: Dataset, flow: Dataflow, needs_validation: bool) -> None:
        self.inputs = inputs
        self.dataset = dataset
        self._usual_size = usual_image_size(flow.model.proto)
        if len(dataset) < 2:
            found = "only one sample, or one batch that the model takes only as a whole"
            cause = f"--inputs gives {'samples that are all alike' if dataset.distinct < dataset.given else found}"
            raise InputError(f"{cause}, so none is left to test on; give different samples, ideally 64 or more")
        roles = _roles_of(len(dataset), counts_by_role(len(dataset.numbers(range(len(dataset)))), needs_validation))
        self.indices: dict[Role, list[int]] = {role: np.flatnonzero(roles == role).tolist() for role in get_args(Role)}
        self.counts = Counter({role: len(dataset.numbers(indices)) for role, indices in self.indices.items()})
        self._dynamic = list(dict.fromkeys(name for axes in dynamic_axes(flow, dataset.first) for name, _ in axes))

    def notes(self) -> Iterator[str]:
        """Notes for the user: how many duplicates were dropped, and at which sizes dynamic inputs were calibrated."""
        if copies := self.dataset.given - self.counts.total():
            yield f"left out {copies} of the {self.dataset.given} samples, which are copies or near copies of others"
        names = defaultdict(list)
        for name in self._dynamic:
            names[self._sizes_in_words(name)].append(f"`{text(name)}`")
        for sizes, inputs in names.items():
            yield f"{listed(inputs)}: calibrated at the size {sizes}"

    def size_warnings(self) -> Iterator[str]:
        """Warn if the model's metadata names an image size that no sample has."""
        for name in self._dynamic:
            shapes = self.dataset.shapes[name]
            sides = {shape[start : start + 2] for shape in shapes for start in (1, 2) if len(shape) == 4}
            if self._usual_size and sides and self._usual_size not in sides:
                cause = f"`{text(name)}` was calibrated at {self._sizes_in_words(name)}"
                advice = "calibrate at the size that you deploy, since the ranges fit that size best"
                yield f"the model's metadata has imgsz {list(self._usual_size)}, but {cause}; {advice}"

    def _sizes_in_words(self, name: str) -> str:
        spans = [(min(sizes), max(sizes)) for sizes in zip(*self.dataset.shapes[name], strict=False)]
        return f"[{', '.join(f'{low} to {high}' if low < high else str(low) for low, high in spans)}]"

    def batches(self, role: Role, indices: Sequence[int] | None = None, count: int = _BATCHES) -> Iterator[Batch]:
        """Yield a role's samples in batches, or only those at `indices`.

        The batch size is at most the role's total number of samples divided by `count`, where batches can be split.
        """
        return self.dataset.batches(
            self.indices[role] if indices is None else indices, max(1, self.counts[role] // count)
        )

    def evenly_spaced(self, role: Role, most: int) -> list[int]:
        """Up to `most` of a role's indices, spread evenly over the data."""
        return [self.indices[role][position] for position in spread_over(len(self.indices[role]), most)]

    def kept(self, role: Role, output_bytes: int) -> list[int]:
        """The indices of as many of a role's samples as fit in memory, each with outputs of `output_bytes`."""
        item_bytes = (self.dataset.sample_bytes + output_bytes) * self.counts[role] // len(self.indices[role])
        return self.evenly_spaced(role, min(max(2, _KEPT_BYTES // max(1, item_bytes)), _MOST_KEPT))


def _roles_of(units: int, counts: dict[Role, int]) -> Array:
    """Assign a role to each item, in the proportions of `counts`. `units` is the number of items in the data set.

    Each role is spread evenly over the data.
    """
    share = units / sum(counts.values())
    validation = int(counts["validation"] * share + 1e-9)
    test = min(max(1, round(counts["test"] * share)), units - validation - 1)
    ranks = (np.arange(units) * _GOLDEN_RATIO % 1).argsort().argsort()
    return np.repeat(list(counts), [units - validation - test, validation, test])[ranks]
