"""Times two models in onnxruntime, in alternating rounds. This runs in the child process that job.py starts."""

from collections.abc import Sequence
from math import inf
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from bnfold.comparison.result import BenchResult, Latency, Timing
from bnfold.data.batching import BatchSizer
from bnfold.data.input_shapes import Shapes
from bnfold.data.inputs import Inputs
from bnfold.data.model_inputs import NoInputsError
from bnfold.errors import InputError
from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.io.read import load
from bnfold.measuring.pairing.interface import interface_changes
from bnfold.options import Progress, RunOptions
from bnfold.runtime.engine import Values
from bnfold.runtime.runners import FileRunner, Runner, runner_for
from bnfold.runtime.sessions import RunError

# A round lasts about this long, so that clock resolution and scheduling add little error.
_ROUND_SECONDS = 0.02
# A session's first run allocates each tensor, and its second allocates one block for all. The third is typical.
_WARM_UP_RUNS = 3
# The median of three rounds is not affected by one disturbed round.
_FEWEST_ROUNDS = 3
# Two sessions of the same model differ in speed by about this fraction, because of memory placement.
_NOISE_FLOOR = 0.03


class _AsSaved(BatchSizer):
    """A BatchSizer that picks no batch size of its own, so that the batch size in the user's files is timed.

    A batch that exceeds the Splitter's limit in bytes is still split.
    """

    def samples_at_once(self, one: Values, two: Values) -> int | None:
        return None


def bench_files(progress: Progress, original: Path, other: Path, options: RunOptions) -> BenchResult:
    """Time two models on the same inputs, with onnxruntime's optimizations off and then on."""
    models = [load(original), load(other)]
    if changes := interface_changes(*(model.proto for model in models)):
        raise InputError(f"the models can't share inputs: {changes[0]}; name a model and a version of it")
    runner = runner_for([Dataflow.of(models[0])], options)
    inputs = Inputs(runner.flow, options, _AsSaved(runner))
    timings = []
    try:
        for optimize in (False, True):
            runners = [FileRunner(model, options.custom_ops, optimize=optimize, timed=True) for model in models]
            feeds = _first_that_runs(runners, inputs)
            timings.append(timed(runners, feeds, options.runs, optimize, progress))
    except (NoInputsError, RunError) as error:
        return BenchResult("unverified", f"the models can't be run: {error}; {options.hint}")
    shapes = {name: np.shape(value) for name, value in feeds.items()}
    return BenchResult("ok", f"median of {options.runs} alternating rounds", tuple(timings), shapes, inputs.assumed)


def _first_that_runs(runners: Sequence[Runner], inputs: Inputs) -> dict[str, Any]:
    """Find an input batch that both models can run, trying several values for the dynamic sizes."""

    def tried(shapes: Shapes) -> dict[str, Any]:
        feeds = next(inputs.samples(shapes)).feeds
        for runner in runners:
            runner.outputs(feeds)
        return feeds

    return inputs.at_first_size_that_runs(tried, RunError)


def timed(
    runners: Sequence[Runner],
    feeds: dict[str, Any],
    rounds: int,
    optimize: bool,
    progress: Progress,
    most_seconds: float = inf,
) -> Timing:
    """Time two loaded models in alternating rounds. Slow models get fewer rounds, to finish in about `most_seconds`."""

    def seconds(runner: Runner, repeats: int) -> float:
        start = perf_counter()
        for _ in range(repeats):
            runner.outputs(feeds)
        return (perf_counter() - start) / repeats

    first_runs = [seconds(runner, _WARM_UP_RUNS) for runner in runners]
    repeats = max(1, round(_ROUND_SECONDS / min(first_runs)))
    rounds = int(min(rounds, max(_FEWEST_ROUNDS, most_seconds / sum(first_runs))))
    times = np.empty((2, rounds))
    for number in range(rounds):
        progress(
            f"timing with optimizations {'on' if optimize else 'off'}: round {number + 1} of {rounds}",
            (optimize + number / rounds) / 2,
        )
        order = (0, 1) if number % 2 else (1, 0)
        for side in order:
            times[side, number] = 1000 * seconds(runners[side], repeats)
    low, ratio, high = np.percentile(times[1] / times[0], (25, 50, 75)).tolist()
    original, other = (Latency(*np.percentile(side, (50, 25, 75)).tolist()) for side in times)
    within_noise = rounds < 4 or low <= 1 <= high or abs(ratio - 1) < _NOISE_FLOOR
    return Timing(optimize, original, other, ratio, within_noise)
