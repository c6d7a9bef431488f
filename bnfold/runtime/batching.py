"""Finds how many samples to feed at once, by running the model on two of them."""

from contextlib import suppress

import numpy as np

from bnfold.runtime.engine import Values
from bnfold.runtime.limits import memory_limit
from bnfold.runtime.runners import StagedRunner
from bnfold.runtime.sessions import DoesNotRunError

# The largest tensor of a batch. Larger batches are no faster.
_TENSOR_BYTES = 1 << 22
# Splitting changes the results of a model whose samples affect each other, so that is put off for longer.
_TENSOR_BYTES_IF_DEPENDENT = 1 << 25
_SAME = 1e-3


class BatchSizer:
    def __init__(self, runner: StagedRunner) -> None:
        self._runner = runner
        # The largest tensor's size over the inputs' size. None if the model can't run on one sample.
        self._growth: float | None = None
        self._is_measured = False
        # Whether a sample's results lie along the first axis, and are the same in any batch.
        self.is_independent = False

    def samples_at_once(self, one: Values, two: Values) -> int | None:
        """`one` is the second of the samples in `two`."""
        input_bytes = max(1, sum(value.nbytes for value in one.values()))
        if not self._is_measured:
            self._is_measured = True
            with memory_limit(self._runner.flow.model.file_bytes, input_bytes), suppress(DoesNotRunError):
                self._measure(one, two, input_bytes)
            self._runner.engine.close_sessions()
        if self._growth is None:
            return None
        budget = _TENSOR_BYTES if self.is_independent else _TENSOR_BYTES_IF_DEPENDENT
        samples = max(1, int(budget / (self._growth * input_bytes)))
        self._runner.engine.growth = self._growth
        return samples

    def runs(self, feeds: Values) -> bool:
        return self._outputs(feeds) is not None

    def keeps_apart(self, two: Values, axis: int) -> bool | None:
        """Whether the second of two slices along an axis has the same results alone. None if the model doesn't run."""
        alone, together = (
            self._outputs({name: value.take([1], axis) for name, value in two.items()}),
            self._outputs(two),
        )
        if alone is None or together is None:
            return None
        return all(_is_second_half(alone[name], value, (0, 1)) for name, value in together.items())

    def _outputs(self, feeds: Values) -> Values | None:
        with (
            memory_limit(self._runner.flow.model.file_bytes, sum(value.nbytes for value in feeds.values())),
            suppress(DoesNotRunError),
        ):
            return self._runner.outputs(feeds)
        return None

    def _measure(self, one: Values, two: Values, input_bytes: int) -> None:
        largest, alone, outputs = input_bytes, {}, set(self._runner.flow.outputs)
        for name, value in self._runner.each_array(one):
            largest = max(largest, value.nbytes)
            if name in outputs:
                alone[name] = value
        self._growth = largest / input_bytes
        together = self._runner.outputs(two)
        self.is_independent = all(_is_second_half(alone.get(name), value, (0,)) for name, value in together.items())


def _is_second_half(alone: object, together: object, axes: tuple[int, ...]) -> bool:
    if not (
        isinstance(alone, np.ndarray)
        and isinstance(together, np.ndarray)
        and alone.size
        and alone.ndim == together.ndim
    ):
        return False
    doubled = [axis for axis in axes[: alone.ndim] if together.shape[axis] == 2 * alone.shape[axis]]
    if not doubled or (half := np.split(together, 2, doubled[0])[1]).shape != alone.shape:
        return False
    if alone.dtype.kind != "f":
        return np.array_equal(half, alone)
    return np.allclose(half, alone, 0, _SAME * np.abs(alone[np.isfinite(alone)]).max(initial=0), equal_nan=True)
