"""What a model is fed: the user's data if --inputs gives some, and otherwise random values."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from bnfold.data.batch import Batch
from bnfold.data.input_shapes import InputShapes, Shapes, SizeChoice, requested_sizes
from bnfold.data.model_inputs import model_inputs
from bnfold.data.random_values import RandomValues
from bnfold.graph.analysis.consumers import Consumers
from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.signature import fed_inputs
from bnfold.options import RunOptions

if TYPE_CHECKING:  # `fuse` checks the data without loading onnxruntime
    from bnfold.data.batching import BatchSizer
    from bnfold.data.labels import Labels
    from bnfold.data.reader import Reader

_Result = TypeVar("_Result")


class Inputs:
    """The source of a model's batches. Raises InputError if --shape or --inputs doesn't suit the model."""

    def __init__(self, flow: Dataflow, options: RunOptions, sizer: "BatchSizer | None" = None) -> None:
        model, consumers = flow.model.proto, Consumers(flow)
        shapes, symbols = requested_sizes(model, options.shape)
        values = fed_inputs(model)
        inputs = model_inputs(model, consumers, shapes, symbols)
        self._runs = options.runs
        self._random = RandomValues(values, inputs, consumers, options.seed)
        self.shapes = InputShapes(values, consumers, shapes, symbols)
        self.reader: Reader | None = None
        if options.inputs:
            from bnfold.data import reader  # slow to import

            self.reader = reader.Reader(options.inputs, inputs, options, sizer)

    @property
    def assumed(self) -> tuple[str, ...]:
        """The assumptions made to fit the user's data to the model."""
        return tuple(self.reader.assumed) if self.reader else ()

    @property
    def labels(self) -> "Labels | None":
        return self.reader.labels if self.reader else None

    @property
    def why_no_labels(self) -> str:
        return self.reader.why_no_labels if self.reader else "random inputs have no labels; give data with --inputs"

    def candidates(self) -> list[Shapes]:
        """Returns the shapes to try for random inputs, likeliest first. With the user's data, returns `[{}]`."""
        return [{}] if self.reader else self.shapes.candidates()

    def at_first_size_that_runs(self, run: Callable[[Shapes], _Result], failure: type[Exception]) -> _Result:
        """Calls `run` with each of the candidate shapes until it doesn't raise `failure`, and returns its result."""
        *likelier, last = self.candidates()
        for shapes in likelier:
            with suppress(failure):
                return run(shapes)
        return run(last)

    def samples(self, shapes: Shapes) -> Iterator[Batch]:
        """Yields the batches of the user's data, or else as many random batches as --runs says."""
        if self.reader:
            yield from self.reader.batches()
            return
        runs = self._runs
        for run in range(runs):
            yield replace(
                self.random_sample(shapes, run),
                place=f"run {run + 1} of {runs}" if runs > 1 else "",
                share_done=run / runs,
            )

    def random_sample(self, shapes: Shapes, run: int = 0) -> Batch:
        return self._random.usual(shapes, run)

    def other_sizes(self, first: Shapes) -> list[SizeChoice]:
        """More shapes to test, after a run at the shapes `first`. There are none with the user's data."""
        return [] if self.reader else self.shapes.other_sizes(first)

    def other_values(self, shapes: Shapes) -> Iterator[Batch]:
        """More random batches to test, with boolean inputs set to false and integer inputs other than 1.

        There are none with the user's data.
        """
        if not self.reader:
            yield from self._random.unusual(shapes, self._runs)
