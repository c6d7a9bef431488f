"""Runs the float model on the calibration samples, and collects statistics of its tensors."""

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
        """Accumulate one batch's statistics, keyed by tensor name. Batches arrive in the data's order."""


@dataclass(frozen=True)
class Calibration:
    """Runs a model on the calibration samples, and reports the progress.

    `meter()` returns a `NoiseMeter`, which compares a model's outputs with the original's. It covers only the samples
    that fit in memory.
    """

    split: Split
    meter: Callable[[], NoiseMeter]
    progress: Progress
    # Reports that a step of that name starts, and returns the function that takes its progress.
    start_step: Callable[[str], Progress]
    # If set, at most this many samples are run.
    most_samples: int | None = None

    @cached_property
    def _indices(self) -> list[int]:
        return self.split.evenly_spaced("calibration", self.most_samples or len(self.split.indices["calibration"]))

    @property
    def samples(self) -> int:
        return len(self.split.dataset.numbers(self._indices))

    def step(self, name: str) -> "Calibration":
        """A copy of this calibration that reports its progress under a new heading, `name`."""
        return replace(self, progress=self.start_step(name))

    def part(self, start: float, end: float) -> "Calibration":
        """A copy whose progress covers the fraction from `start` to `end` of the current step."""
        return replace(self, progress=lambda activity, share=0: self.progress(activity, start + share * (end - start)))

    def observe(
        self, network: Network, summaries: Mapping[str, Callable[[Array, Batch], _Result]]
    ) -> Iterator[dict[str, _Result]]:
        """Run the model on the calibration samples, and yield each batch's statistics, keyed by tensor name.

        `summaries` maps a tensor's name to the function that computes its statistics. The tensor is then freed.
        """
        if not summaries:
            return
        runner = network.runner()
        done = 0

        def summarized(batch: Batch) -> tuple[Batch, dict[str, _Result]]:
            return batch, {
                name: summaries[name](network.axes.real_part(name, value, batch), batch)
                for name, value in runner.each_value(batch.feeds, summaries)
                if isinstance(value, np.ndarray) and value.size
            }

        for batch, found in in_threads(summarized, self.split.batches("calibration", self._indices)):
            done += batch.count
            self.progress(f"sample {done} of {self.samples}", done / self.samples)
            yield found

    def observe_with(self, network: Network, observers: Sequence[Observer]) -> None:
        """Run the model on the calibration samples once, and give each observer the statistics that it asked for."""

        def summarize(name: str, values: Array, batch: Batch) -> dict[Observer, Any]:
            wanting = (observer for observer in observers if name in observer.summaries)
            return {observer: observer.summaries[name](values, batch) for observer in wanting}

        summaries = {name: partial(summarize, name) for observer in observers for name in observer.summaries}
        for found in self.observe(network, summaries):
            for observer in observers:
                observer.add({name: made[observer] for name, made in found.items() if observer in made})


def in_threads(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Map a function over items in a thread pool, and yield the results in order.

    The fixed order keeps sums reproducible. Only a few items are in flight at a time, which bounds memory.
    """
    pending: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(THREADS) as pool:
        for item in items:
            pending.append(pool.submit(np.errstate(all="ignore")(function), item))
            if len(pending) > THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
