"""Scores both models by top-1 accuracy or by --metric, and gives the drop with a confidence interval."""

from collections import Counter
from collections.abc import Mapping
from math import ceil, sqrt
from typing import Any

import numpy as np

from bnfold.data.inputs import Inputs
from bnfold.data.labels import Labels
from bnfold.errors import InputError
from bnfold.graph.dtypes import Array, is_float
from bnfold.graph.proto import text
from bnfold.measuring.options import Goals
from bnfold.measuring.outputs import Scorer
from bnfold.measuring.reference import Reference
from bnfold.measuring.result import MetricDrop
from bnfold.measuring.tensor_errors import Z_95
from bnfold.measuring.user_metric import Outputs, Question, ask
from bnfold.wording import counted, listed

TOP_1 = "top-1 accuracy"

# An accuracy this close to chance, on a scale from 0 (chance) to 1 (always right), means that the labels don't fit.
_NEAR_CHANCE = 0.1
# A class with fewer samples than this may be missed or confused by chance, so the label checks skip it.
_FEWEST_OF_A_CLASS = 5
_FIX_THE_ORDER = "list the classes in the model's order in a classes.txt in --inputs, or number the labels as it does"
_FIX_DATA_OR_ORDER = f"prepare the data as in training (--pixels, --mean, --std), and {_FIX_THE_ORDER}"


def require_labels(goals: Goals, inputs: Inputs) -> None:
    """Raise InputError if --max-drop needs labels and the data has none."""
    if goals.max_drop is not None and goals.metric is None and inputs.labels is None:
        cause = f"--max-drop measures top-1 accuracy, but {inputs.why_no_labels}"
        raise InputError(f"{cause}. Without labels, use --min-agreement or --metric")


def scorer_for(goals: Goals, inputs: Inputs) -> Scorer | None:
    """The scorer that the goals need, or None if they need none."""
    require_labels(goals, inputs)
    if goals.metric is not None:
        return _ByUserMetric(str(goals.metric), inputs.labels)
    return _ByTopClass(inputs.labels) if goals.max_drop is not None and inputs.labels else None


def fewest_samples(goals: Goals) -> int:
    """The fewest samples that can confirm --max-drop.

    With fewer, the confidence interval of top-1 accuracy exceeds the limit even if no prediction changes.
    """
    if goals.max_drop is None:
        return 0
    return 2 if goals.metric is not None else ceil(100 * Z_95 / goals.max_drop) - 2


def too_few_samples_error(goals: Goals, subject: str, needed: int) -> InputError:
    """The error for too few samples to decide --max-drop. `subject` describes them, and starts the message."""
    cause = f"{subject} can't tell whether --max-drop {goals.max_drop:g} holds"
    return InputError(f"{cause}; give at least {needed} samples with --inputs, or allow a larger drop")


class _ByTopClass:
    """Scores both models by top-1 accuracy on the user's labels."""

    def __init__(self, labels: Labels) -> None:
        self._labels = labels
        self._numbers: list[int] = []
        # For each output that may hold classes: both models' predictions, and the number of classes.
        self._answers: dict[str, list[Array]] = {}
        self._classes: dict[str, int | None] = {}

    def add(self, reference: Reference, results: Mapping[str, Any]) -> None:
        count = reference.batch.count
        answers = {}
        for name, (expected, actual) in reference.paired_with(results, reference.outputs).items():
            old, new = reference.classes(name, expected), reference.classes(name, actual)
            if old is not None and old.size == count and (name in self._answers or not self._numbers):
                new = new if new is not None and actual.shape == expected.shape else np.full(count, -1)
                answers[name] = [*self._answers.get(name, ()), np.stack([old.ravel(), new.ravel()])]
                self._classes[name] = _classes_in(reference, name)
        if not answers:
            raise InputError(
                "no output holds a class for each sample, so --max-drop needs --metric to score the outputs"
            )
        self._answers = answers
        self._numbers += reference.batch.numbers

    def drop(self) -> MetricDrop:
        """The drop in accuracy, measured on the output where the original is right most often.

        The interval is that of Agresti and Min, for paired proportions.
        """
        labels = {name: _as_classes(self._labels.of(self._numbers, self._classes[name])) for name in self._answers}
        answers = {name: np.concatenate(batches, 1) for name, batches in self._answers.items()}
        name = max(answers, key=lambda name: np.count_nonzero(answers[name][0] == labels[name]))
        require_fitting_labels(name, answers[name][0], labels[name], self._classes[name])
        before, after = answers[name] == labels[name]
        lost, gained = int((before & ~after).sum()), int((after & ~before).sum())
        samples = len(before)
        # Their method adds half a sample to each of the four outcomes.
        centre = 100 * (lost - gained) / (samples + 2)
        half_width = 100 * Z_95 * sqrt(lost + gained + 1 - (lost - gained) ** 2 / (samples + 2)) / (samples + 2)
        interval = max(-100.0, centre - half_width), min(100.0, centre + half_width)
        drop = 100 * (lost - gained) / samples
        return MetricDrop(TOP_1, float(before.mean()), float(after.mean()), drop, interval, samples)


def _classes_in(reference: Reference, name: str) -> int | None:
    """The number of classes that an output has scores for, or None if it doesn't hold scores."""
    values = reference.outputs[name]
    has_scores = is_float(values) and reference.classes(name, values) is not None
    return values.size // reference.batch.count if has_scores else None


def _as_classes(labels: list[Any]) -> Array:
    """Convert labels, given as whole numbers or one-hot rows, to class numbers."""
    if len({np.shape(label) for label in labels}) == 1:
        rows = np.array(labels).reshape(len(labels), -1)
        is_numeric = rows.dtype.kind in "biuf"
        if is_numeric and rows.shape[1] > 1 and ((rows == 1).sum(1) == 1).all() and rows.sum() == len(rows):
            return np.asarray(rows.argmax(1))
        if is_numeric and rows.shape[1] == 1 and (rows == np.rint(rows)).all():
            return rows[:, 0].astype(np.int64)
    raise InputError("the labels are not class numbers; save one whole number for each sample, or use --metric")


class _ByUserMetric:
    """Collects both models' outputs for each sample, and has the user's metric score them."""

    def __init__(self, name: str, labels: Labels | None) -> None:
        self._name = name
        self._labels = labels
        self._numbers: list[int] = []
        self._outputs: Outputs = []
        self._reference: Outputs = []
        self._classes: int | None = None
        self._has_new_nan = False

    def add(self, reference: Reference, results: Mapping[str, Any]) -> None:
        outputs = reference.arrays_in({name: results[name] for name in reference.outputs})
        for name, values in outputs.items():
            self._classes = self._classes or _classes_in(reference, name)
            self._has_new_nan |= bool(np.isnan(values).any() and not np.isnan(reference.outputs[name]).any())
        self._outputs += _by_sample(outputs, reference)
        self._reference += _by_sample(reference.outputs, reference)
        self._numbers += reference.batch.numbers

    def drop(self) -> MetricDrop:
        if self._has_new_nan:
            return MetricDrop(self._name, 1, 0, 100, (100, 100), len(self._outputs))
        labels = self._labels.of(self._numbers, self._classes) if self._labels else None
        return ask(Question(self._outputs, self._reference, labels))


def _by_sample(outputs: Mapping[str, Array], reference: Reference) -> Outputs:
    """Split a batch's outputs into one entry per sample, with padding set to zero.

    An output without a sample axis is given whole to every sample.
    """
    entries: Outputs = [{} for _ in range(reference.batch.count)]
    for name, values in outputs.items():
        axis, real = reference.sample_axis(name), reference.real_places(name, values)
        values = values if real is None else np.where(real, values, values.dtype.type(0))
        if axis is None and name in reference.row_axes and len(entries) > 1:
            cause = f"the rows of `{text(name)}` belong to a whole batch, but a metric needs them per sample"
            raise InputError(f"{cause}; give each sample as a file or an item of its own")
        for number, entry in enumerate(entries):
            entry[text(name)] = values if axis is None else np.asarray(values.take(number, axis))
    return entries


def require_fitting_labels(output: str, answers: Array, labels: Array, classes: int | None) -> None:
    """Raise InputError if the original's accuracy suggests that the data or the order of the labels is wrong.

    `answers` are the original's predictions. `classes` is its number of classes, if that is known.
    """
    if classes and not 0 <= labels.min() <= labels.max() < classes:
        cause = f"the labels run from {labels.min()} to {labels.max()}, but `{text(output)}` has {classes} classes"
        raise InputError(f"{cause}, numbered from 0; {_FIX_THE_ORDER}")
    accuracy = float(np.mean(answers == labels))
    chance = 1 / (classes or max(2, len({*labels, *answers})))
    scored = f"the original is right on only {accuracy:.1%} of {counted(len(labels), 'sample')}"
    advice = f"so the data or the labels' order is wrong; {_FIX_DATA_OR_ORDER}"
    # Guessing may beat chance by two standard errors. The allowance is capped at 0.5, however few samples there are.
    luck = min(0.5, 2 * (chance / (1 - chance) / len(labels)) ** 0.5)
    if (accuracy - chance) / (1 - chance) < max(_NEAR_CHANCE, luck):
        raise InputError(f"{scored}, which is near chance ({chance:.1%}), {advice}")

    # Wrong data or a wrong order may leave some classes intact and score well above chance, so check each class too.
    sizes = {label: size for label, size in Counter(labels.tolist()).items() if size >= _FEWEST_OF_A_CLASS}
    confusions = Counter(zip(labels.tolist(), answers.tolist(), strict=True))
    taken_for = {
        label: answer
        for (label, answer), count in confusions.items()
        if label != answer and label in sizes and count > sizes[label] / 2
    }
    swapped = sorted(label for label, answer in taken_for.items() if answer in taken_for)
    if sum(sizes[label] for label in swapped) > _NEAR_CHANCE * len(labels):
        pairs = listed(f"{label} for {taken_for[label]}" for label in swapped)
        raise InputError(f"{scored}, and mostly mistakes class {pairs}, {advice}")
    missed = sorted(label for label, size in sizes.items() if confusions[label, label] < _NEAR_CHANCE * size)
    if sum(sizes[label] for label in missed) > len(labels) / 3:
        raise InputError(f"{scored}, and hardly ever on the classes {listed(map(str, missed))}, {advice}")
