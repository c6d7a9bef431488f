"""Times two models in onnxruntime, in alternating rounds. This runs in the child process."""

from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from bnfold.analysis.dataflow import Flow
from bnfold.errors import InputError
from bnfold.inputs.generated import Inputs, NoInputsError
from bnfold.model.io.read import load
from bnfold.options import Settings
from bnfold.pairing.interface import interface_changes
from bnfold.results import BenchResult, Latency, Timing
from bnfold.runtime.sessions import brief, open_session, session_options

_ROUND_SECONDS = 0.02
_WARM_UP_RUNS = 3
# Two sessions of one model differ by about this much, from where their memory happens to lie.
_NOISE_FLOOR = 0.03


def bench_files(progress: Callable[[str], None], original: Path, fused: Path, settings: Settings) -> BenchResult:
    models = [load(original), load(fused)]
    if changes := interface_changes(*(model.proto for model in models)):
        raise InputError(f"the models can't share inputs: {changes[0]}; name an original and its fused model")
    inputs = Inputs(Flow.of(models[0]), settings)
    timings = []
    try:
        for optimize in (False, True):
            options = session_options(settings.custom_ops, timed=True, optimize=optimize)
            sessions = [open_session(str(path), options) for path in (original, fused)]
            feeds = _first_that_runs(sessions[0], inputs)
            timings.append(_time(sessions, feeds, settings.runs, optimize, progress))
    except InputError:
        raise
    except Exception as error:  # onnxruntime's errors have no common base
        cause = str(error) if isinstance(error, NoInputsError) else f"onnxruntime can't run the models: {brief(error)}"
        return BenchResult("unverified", f"{cause}; try --inputs, --shape or --custom-ops")
    shapes = {name: np.shape(value) for name, value in feeds.items()}
    return BenchResult("ok", f"median of {settings.runs} alternating rounds", tuple(timings), shapes, inputs.assumed)


def _first_that_runs(session: Any, inputs: Inputs) -> dict[str, Any]:
    *others, last = inputs.candidates()
    for shapes in others:
        feeds = next(inputs.samples(shapes)).feeds
        try:
            session.run(None, feeds)
            return feeds
        except Exception:  # the last candidate's error is the one reported
            continue
    return next(inputs.samples(last)).feeds


def _time(
    sessions: list[Any], feeds: dict[str, Any], rounds: int, optimize: bool, progress: Callable[[str], None]
) -> Timing:
    def seconds(session: Any, repeats: int) -> float:
        start = perf_counter()
        for _ in range(repeats):
            session.run(None, feeds)
        return (perf_counter() - start) / repeats

    repeats = max(1, round(_ROUND_SECONDS / min(seconds(session, _WARM_UP_RUNS) for session in sessions)))
    times = np.empty((2, rounds))
    for number in range(rounds):
        progress(f"timing with optimizations {'on' if optimize else 'off'}: round {number + 1} of {rounds}")
        for side in (0, 1) if number % 2 else (1, 0):
            times[side, number] = 1000 * seconds(sessions[side], repeats)
    low, ratio, high = np.percentile(times[1] / times[0], (25, 50, 75)).tolist()
    original, fused = (Latency(*np.percentile(side, (50, 25, 75)).tolist()) for side in times)
    return Timing(optimize, original, fused, ratio, rounds < 4 or low <= 1 <= high or abs(ratio - 1) < _NOISE_FLOOR)
