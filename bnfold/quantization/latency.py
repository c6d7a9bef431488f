"""Times the float model and the int8 one in the target."""

from bnfold.comparison.bench import timed
from bnfold.data.batch import Batch
from bnfold.deployment.runtimes import runtime_of
from bnfold.graph.model import Model
from bnfold.options import Progress
from bnfold.quantization.options import QuantizeOptions
from bnfold.quantization.result import LatencyRatio
from bnfold.runtime.sessions import DoesNotRunError

# Both models' rounds then take about a second, unless one run is longer than a round.
_ROUNDS = 21


def latency_of(
    original: Model, quantized: Model, batch: Batch, options: QuantizeOptions, progress: Progress
) -> LatencyRatio | None:
    """None if the target can't be timed here, or can't run the original."""
    runtime = runtime_of(options.target)
    if not runtime.is_quick:
        return None
    progress("timing both models", 0.9)
    try:
        runners = [runtime.quick_runner(model, options.run.custom_ops) for model in (original, quantized)]
        timing = timed(runners, batch.feeds, _ROUNDS, True, lambda *_: None)
    except DoesNotRunError:
        return None
    before, after = timing.original.median_ms, timing.fused.median_ms
    return LatencyRatio(before, after, after / before)
