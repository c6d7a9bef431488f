"""Refuses labels on which the original does no better than guessing: a drop from such a score would pass any model."""

from collections import Counter

import numpy as np

from bnfold.errors import InputError
from bnfold.graph.dtypes import Array
from bnfold.graph.proto import text
from bnfold.wording import counted, listed

# The share of the way from guessing to being always right that counts as nothing.
_HARDLY = 0.1
# A class with fewer samples may be missed, or be taken for another, by chance.
_FEWEST_OF_A_CLASS = 5
_MEND_THE_ORDER = "list the classes in the model's order in a classes.txt in --inputs, or number the labels as it does"
_MEND_EITHER = f"prepare the data as in training (--pixels, --mean, --std), and {_MEND_THE_ORDER}"


def require_fitting_labels(output: str, answers: Array, labels: Array, classes: int | None) -> None:
    """`answers` are the original's, and `classes` is how many it has, if that is known."""
    if classes and not 0 <= labels.min() <= labels.max() < classes:
        cause = f"the labels run from {labels.min()} to {labels.max()}, but `{text(output)}` has {classes} classes"
        raise InputError(f"{cause}, from 0; {_MEND_THE_ORDER}")
    accuracy, chance = float(np.mean(answers == labels)), 1 / (classes or max(2, len({*labels, *answers})))
    scored = f"the original is right on only {accuracy:.1%} of {counted(len(labels), 'sample')}"
    either = f"so the data or the labels' order is wrong; {_MEND_EITHER}"
    # Guessing may be lucky, by two standard errors. Half the way is beyond that, however few the samples.
    luck = min(0.5, 2 * (chance / (1 - chance) / len(labels)) ** 0.5)
    if (accuracy - chance) / (1 - chance) < max(_HARDLY, luck):
        raise InputError(f"{scored}, which is near chance ({chance:.1%}), {either}")

    # Either fault may spare some classes, and so score well above chance.
    sizes = {label: size for label, size in Counter(labels.tolist()).items() if size >= _FEWEST_OF_A_CLASS}
    confusions = Counter(zip(labels.tolist(), answers.tolist(), strict=True))
    taken_for = {
        label: answer
        for (label, answer), count in confusions.items()
        if label != answer and label in sizes and count > sizes[label] / 2
    }
    swapped = sorted(label for label, answer in taken_for.items() if answer in taken_for)
    if sum(sizes[label] for label in swapped) > _HARDLY * len(labels):
        pairs = listed(f"{label} for {taken_for[label]}" for label in swapped)
        raise InputError(f"{scored}, and mostly takes class {pairs}, {either}")
    missed = sorted(label for label, size in sizes.items() if confusions[label, label] < _HARDLY * size)
    if sum(sizes[label] for label in missed) > len(labels) / 3:
        raise InputError(f"{scored}, and hardly ever on the classes {listed(map(str, missed))}, {either}")
