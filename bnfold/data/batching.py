"""Finds how many samples to feed at once, by running the model on two of them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from bnfold.data.axes import SAME
from bnfold.runtime.engine import Values, total_bytes
from bnfold.runtime.limits import memory_limit
from bnfold.runtime.runners import StagedRunner
from bnfold.runtime.sessions import DoesNotRunError

# The size that a batch's largest tensor may have. A few such tensors fit a processor's last-level cache, and larger
# batches are no faster.
_TENSOR_BYTES = 1 << 22
# If samples affect each other, splitting a batch changes the results. So such a batch may be much larger.
_TENSOR_BYTES_IF_DEPENDENT = StagedRunner.most_tensor_bytes // 2


class BatchSizer:
    """Tries the model on small batches, to learn which batch sizes it takes and whether samples affect each other."""

    def __init__(self, runner: StagedRunner) -> None:
        self._runner = runner
        self._is_measured = False
        # Whether a sample's results lie along the first axis, and are the same in any batch.
        self.is_independent = False

    def samples_at_once(self, one: Values, two: Values) -> int | None:
        """Returns the batch size that keeps the largest tensor within its budget, or None if one sample doesn't run.

        `two` holds two samples, and `one` holds the second of them. Only the first call runs the model.
        """
        engine = self._runner.engine
        input_bytes = max(1, total_bytes(one.values()))
        if not self._is_measured:
            self._is_measured = True
            with self._attempt(one):
                engine.growth = max(value.nbytes for _, value in self._runner.each_array(one)) / input_bytes
                self.is_independent = self._agree(one, two, (0,))
            engine.close_sessions()
        budget = _TENSOR_BYTES if self.is_independent else _TENSOR_BYTES_IF_DEPENDENT
        return None if engine.growth is None else max(1, int(budget / (max(1, engine.growth) * input_bytes)))

    def runs(self, feeds: Values) -> bool:
        """Whether the model runs on these inputs."""
        with self._attempt(feeds):
            self._runner.outputs(feeds)
            return True
        return False

    def keeps_apart(self, two: Values, axis: int) -> bool | None:
        """Whether the model treats the two slices of `two` along an axis independently. None if it doesn't run on them.

        It does if the second slice gives the same results alone as it does together with the first.
        """
        with self._attempt(two):
            return self._agree({name: value.take([1], axis) for name, value in two.items()}, two, (0, 1))
        return None

    @contextmanager
    def _attempt(self, feeds: Values) -> Iterator[None]:
        """A context manager that applies the memory limit and suppresses DoesNotRunError."""
        with memory_limit(self._runner.flow.model.file_bytes, total_bytes(feeds.values())), suppress(DoesNotRunError):
            yield

    def _agree(self, one: Values, two: Values, axes: tuple[int, ...]) -> bool:
        alone, together = self._runner.outputs(one), self._runner.outputs(two)
        return all(_is_second_half(alone[name], value, axes) for name, value in together.items())


def _is_second_half(alone: object, together: object, axes: tuple[int, ...]) -> bool:
    """Whether a tensor computed from one sample (`alone`) equals its share of a run on two samples (`together`).

    That share is the second half, along the first of `axes` on which `together` is twice as long.
    """
    if not (isinstance(alone, np.ndarray) and isinstance(together, np.ndarray) and alone.ndim == together.ndim):
        return False
    doubled = [axis for axis in axes[: alone.ndim] if together.shape[axis] == 2 * alone.shape[axis]]
    if not (alone.size and doubled) or (half := np.split(together, 2, doubled[0])[1]).shape != alone.shape:
        return False
    if alone.dtype.kind != "f":
        return np.array_equal(half, alone)
    return np.allclose(half, alone, 0, SAME * np.abs(alone[np.isfinite(alone)]).max(initial=0), equal_nan=True)
