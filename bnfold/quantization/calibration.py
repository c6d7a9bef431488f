"""Runs the float model on the calibration samples, and hands over a summary of each wanted tensor."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

import numpy as np

from bnfold.data.batch import Batch
from bnfold.graph.dtypes import Array
from bnfold.measuring.trials import THREADS, NoiseMeter
from bnfold.options import Progress
from bnfold.quantization.network import Network
from bnfold.quantization.samples import Split

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
# For each tensor, a function that summarizes its values in one batch. It is called in several threads.
Summaries = Mapping[str, Callable[[Array, Batch], Any]]


class Observer(Protocol):
    """Gathers statistics of some tensors. One pass over the samples can serve several observers."""

    summaries: Summaries

    def add(self, found: Mapping[str, Any]) -> None:
        """Takes the summaries of one batch after another, in the data's order."""


@dataclass(frozen=True)
class Calibration:
    """What the steps learn from. `meter()` holds some of its samples, with the original's outputs for them."""

    split: Split
    meter: Callable[[], NoiseMeter]
    progress: Progress
    # Reports that a step of that name starts, and returns the function that takes its progress.
    start_step: Callable[[str], Progress]
    # Set if only that many of the samples are run.
    most_samples: int | None = None

    @cached_property
    def _indices(self) -> list[int]:
        return self.split.some("calibrate", self.most_samples or len(self.split.indices["calibrate"]))

    @property
    def samples(self) -> int:
        return len(self.split.dataset.numbers(self._indices))

    def step(self, name: str) -> "Calibration":
        return replace(self, progress=self.start_step(name))

    def part(self, start: float, end: float) -> "Calibration":
        """For work that takes a step's progress from `start` to `end`."""
        return replace(self, progress=lambda activity, share=0: self.progress(activity, start + share * (end - start)))

    def observe(
        self, network: Network, summaries: Mapping[str, Callable[[Array, Batch], _Result]]
    ) -> Iterator[dict[str, _Result]]:
        """For one piece of the data after another. A summary is made at once, so that its tensor can be dropped."""
        runner, done = network.runner(), 0

        def summarized(batch: Batch) -> tuple[Batch, dict[str, _Result]]:
            return batch, {
                name: summaries[name](network.axes.real_part(name, value, batch), batch)
                for name, value in runner.each_value(batch.feeds, summaries)
                if isinstance(value, np.ndarray) and value.size
            }

        for batch, found in in_threads(summarized, self.split.pieces("calibrate", self._indices)) if summaries else ():
            done += batch.count
            self.progress(f"sample {done} of {self.samples}", done / self.samples)
            yield found

    def observe_with(self, network: Network, observers: Sequence[Observer]) -> None:
        """Runs the samples once for all observers."""

        def summarize(name: str, values: Array, batch: Batch) -> dict[Observer, Any]:
            wanting = (observer for observer in observers if name in observer.summaries)
            return {observer: observer.summaries[name](values, batch) for observer in wanting}

        summaries = {name: partial(summarize, name) for observer in observers for name in observer.summaries}
        for found in self.observe(network, summaries):
            for observer in observers:
                observer.add({name: made[observer] for name, made in found.items() if observer in made})


def in_threads(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """In order, so that sums come out the same each time, and only a few items ahead, so that memory stays flat."""
    pending: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(THREADS) as pool:
        for item in items:
            pending.append(pool.submit(np.errstate(all="ignore")(function), item))
            if len(pending) > THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
