"""Finds which axis of a tensor holds the samples and which the tokens, by running the model.

Size alone doesn't identify an axis: one of length 12 need not hold the tokens, even if the input has 12 tokens.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property

import numpy as np

from bnfold.data.batch import Batch
from bnfold.graph.dtypes import Array, is_float
from bnfold.graph.signature import declared, fed_inputs
from bnfold.runtime.engine import Values
from bnfold.runtime.runners import StagedRunner
from bnfold.runtime.sessions import DoesNotRunError

# Results this close count as equal, since a kernel may sum in another order in another run. It is the relative
# tolerance that verification gives a float32 output.
SAME = 1e-3

# Maps a tensor's name to one of its axes. A tensor that has no such axis is left out.
_Axes = dict[str, int]


class TensorAxes:
    """Finds the sample axis and the token axis of each tensor in `names`. The model runs when one is first needed."""

    def __init__(self, runner: StagedRunner, batch: Batch, names: Collection[str]) -> None:
        self._runner = runner
        self._batch = batch
        self._names = names
        self._declared = {value.name: declared(value)[1] for value in fed_inputs(runner.flow.model.proto)}

    def sample_axis(self, name: str, values: Array, batch: Batch) -> int | None:
        """Returns the axis of a tensor that has one index for each sample of the batch, or None if there is none."""
        # In a batch of one, an axis of size 1 can serve. If the tensor has only one such axis, no run is needed.
        leading = values.shape[: 1 + max(batch.axes.values(), default=0)]
        by_size = leading.index(1) if batch.size == 1 and 1 in leading else None
        if by_size is not None and values.shape.count(1) == 1:
            return by_size
        axis = self._sample_axes.get(name)
        return axis if axis is not None and values.shape[axis : axis + 1] == (batch.size,) else by_size

    def without_repeats(self, name: str, values: Array, batch: Batch) -> Array:
        """Returns a tensor without the repeated samples that padded its batch to a fixed size."""
        axis = self.sample_axis(name, values, batch) if batch.repeats else None
        return values if axis is None else values.take(range(batch.count), axis)

    def real_places(self, name: str, values: Array, batch: Batch) -> Array | None:
        """Returns a mask that is true where a tensor belongs to real tokens, and false at padding tokens.

        `values` must come from `without_repeats`, and the mask broadcasts against it. Returns None if the tensor has no
        padding.
        """
        for mask in batch.token_masks:
            real = batch.real_tokens(mask)
            axis = None if real is None else self._token_axes[mask].get(name)
            if real is None or axis is None or values.shape[axis : axis + 1] != real.shape[1:]:
                continue
            if batch.count == 1:
                return real.reshape(-1, *[1] * (values.ndim - 1 - axis))
            sample_axis = self._sample_axes.get(name)
            if sample_axis is not None and sample_axis != axis and values.shape[sample_axis] == batch.count:
                return np.moveaxis(real.reshape(*real.shape, *[1] * (values.ndim - 2)), (0, 1), (sample_axis, axis))
        return None

    def real_part(self, name: str, values: Array, batch: Batch) -> Array:
        """Returns a tensor without its repeated samples, and with zeros at its padding tokens."""
        values = self.without_repeats(name, values, batch)
        real = self.real_places(name, values, batch)
        return values if real is None else np.where(real, values, values.dtype.type(0))

    @cached_property
    def _sample_axes(self) -> _Axes:
        """Finds the sample axes by changing the batch size or, if that is fixed, by changing the last sample."""
        batch = self._batch
        if batch.axes and not any(isinstance(self._dimension(*place), int) for place in batch.axes.items()):
            with suppress(DoesNotRunError):
                return self._by_another_size(batch.take([0]).feeds, batch.axes)
        if batch.size < 2 or not batch.axes:
            return {}
        changed = batch.take([*range(batch.size - 1), _row_unlike_the_last(batch)]).feeds
        with suppress(DoesNotRunError):
            return {name: axis for name, axis, _ in self._by_another_value(batch.feeds, changed, batch.size)}
        return {}

    @cached_property
    def _token_axes(self) -> dict[str, _Axes]:
        return {mask: self._token_axes_of(mask) for mask in self._batch.token_masks}

    def _token_axes_of(self, mask: str) -> _Axes:
        """Finds the axes that match this attention mask's token axis, by changing the length or the last token."""
        feeds = self._batch.feeds
        axis = 1 - self._batch.axes[mask]
        length = feeds[mask].shape[axis]
        dimension = self._dimension(mask, axis)
        as_long = [name for name in self._batch.axes if np.shape(feeds[name])[axis : axis + 1] == (length,)]
        named_alike = [name for name in as_long if self._dimension(name, axis) == dimension]
        # Some exporters give the length a different symbolic name in each input. Then the sizes must decide.
        inputs = named_alike if named_alike[1:] else as_long
        if not isinstance(dimension, int):
            with suppress(DoesNotRunError):
                return self._by_another_size(feeds, dict.fromkeys(inputs, axis), -1 if length > 2 else 1)
        padded = feeds | {mask: np.ones_like(feeds[mask])}
        np.moveaxis(padded[mask], axis, 0)[-1] = 0
        changed = padded | {name: feeds[name].take([*range(length - 1), 0], axis) for name in inputs if name != mask}
        with suppress(DoesNotRunError):
            return {name: at for name, at, differs in self._by_another_value(padded, changed, length) if differs}
        return {}

    def _dimension(self, name: str, axis: int) -> int | str | None:
        shape = self._declared[name]
        return shape[axis] if shape else None

    def _by_another_size(self, feeds: Values, axes: Mapping[str, int], step: int = 1) -> _Axes:
        """Grows these axes of the inputs by `step`, and returns the axis of each tensor that grows with them."""
        size = next(feeds[name].shape[axis] for name, axis in axes.items())
        resized = feeds | {name: feeds[name].take(np.arange(size + step) % size, axis) for name, axis in axes.items()}
        before = {name: values.shape for name, values in self._arrays(feeds)}
        found = _Axes()
        for name, values in self._arrays(resized):
            # A Squeeze may have removed an axis of size 1.
            old = before[name] if len(before.get(name, ())) == values.ndim else (size,) * values.ndim
            if (size, size + step) in (pairs := list(zip(old, values.shape, strict=True))):
                found[name] = pairs.index((size, size + step))
        return found

    def _by_another_value(self, feeds: Values, changed: Values, size: int) -> Iterator[tuple[str, int, bool]]:
        """Finds each tensor's sample or token axis, from two runs whose inputs differ only in the last sample or token.

        That axis has length `size`, and along it the tensor changes at most at the last index. Yields the tensor's
        name, the axis, and whether the tensor changed at all.
        """
        for (name, old), (other, new) in zip(self._arrays(feeds), self._arrays(changed), strict=False):
            if name == other and old.shape == new.shape:
                differs = _differences(old, new)
                for axis in (axis for axis, length in enumerate(old.shape) if length == size):
                    if not np.moveaxis(differs, axis, 0)[:-1].any():
                        yield name, axis, bool(differs.any())
                        break

    def _arrays(self, feeds: Values) -> Iterator[tuple[str, Array]]:
        for name, value in self._runner.each_value(feeds, {*self._names, *self._runner.flow.outputs}):
            if isinstance(value, np.ndarray):
                yield name, value


def _row_unlike_the_last(batch: Batch) -> int:
    """Returns the position of a sample that differs from the batch's last one, or 0 if all are equal."""

    def is_unlike(row: int) -> bool:
        inputs = (np.moveaxis(batch.feeds[name], axis, 0) for name, axis in batch.axes.items())
        return not all(np.array_equal(rows[row], rows[-1]) for rows in inputs)

    return next(filter(is_unlike, range(batch.size)), 0)


def _differences(old: Array, new: Array) -> Array:
    """Returns a mask of the elements that differ by more than rounding."""
    if not is_float(old):
        return np.asarray(old != new)
    old, new = (np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0) for values in (old, new))
    changes = np.abs(new - old)
    # The threshold is relative to the largest change. Relative to the values, a large offset or a mask value such as
    # -1e9 would hide every change.
    return np.asarray(changes > SAME * changes.max(initial=0))
