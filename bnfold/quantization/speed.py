"""Checks --max-time, and uses the target's profile to explain why an int8 model is slow."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bnfold.comparison.result import Gate
from bnfold.graph.model import Model
from bnfold.quantization.options import QuantizeOptions
from bnfold.quantization.result import MAX_TIME_FLAG, LatencyRatio, QuantizeResult
from bnfold.runtime.engine import Values
from bnfold.targets.target import Kernel
from bnfold.wording import listed, quoted

# Several runs are profiled, since a session's first two are slowed by allocating memory.
_PROFILED_RUNS = 6
# The profiler counts whole microseconds and adds overhead to each kernel, so it is useless for shorter runs.
_SHORTEST_PROFILED_MS = 0.1
# A change below this share of the original's time is not reported.
_LEAST_CHANGE = 0.03
_MOST_NAMED = 4
_LAYERS, _CONVERSIONS = "the layers", "converting to and from int8"
_GROUPS = {"integer layer": _LAYERS, "float layer": _LAYERS, "conversion": _CONVERSIONS}


def with_speed_judged(
    result: QuantizeResult, models: Sequence[Model], feeds: Values, options: QuantizeOptions
) -> QuantizeResult:
    """Check --max-time, and add the cause if the model is slow. `models` are the original and the int8 model."""
    latency, limit = result.latency, options.max_time
    if not (result.ok and result.comparison) or (latency is None and limit is None):
        return result
    if latency is None:
        cause = f"{options.rules.title} can't run the original, so {MAX_TIME_FLAG} can't be judged"
        return replace(result, status="unverified", message=f"{cause}; leave it out")
    is_missed = limit is not None and latency.ratio > limit
    if limit is not None:
        gates = (*result.comparison.gates, Gate(MAX_TIME_FLAG, limit, not is_missed))
        result = replace(result, comparison=replace(result.comparison, gates=gates))
    if not (is_missed or latency.is_no_faster):
        return result
    cause = "; ".join(_causes(result, latency, models, feeds, options))
    time = f"it takes {latency.ratio:.2f} times the original's time"
    if not is_missed:
        return replace(result, latency_cause=cause, message=f"{time} ({cause}); it has {result.message}")
    advice = f"raise {MAX_TIME_FLAG}" + (", lower the accuracy goal" if result.high_precision else "")
    message = f"{MAX_TIME_FLAG} {limit:g} can't be met: {time} ({cause}); {advice}, or ship the float model"
    return replace(result, status="gate-failed", latency_cause=cause, message=message)


def _causes(
    result: QuantizeResult, latency: LatencyRatio, models: Sequence[Model], feeds: Values, options: QuantizeOptions
) -> Iterator[str]:
    """Yield the reasons why the int8 model is slow."""
    if latency.original_ms < _SHORTEST_PROFILED_MS:
        yield "the model is too small to gain from int8, since calling its kernels takes most of the time"
    else:
        profiles = (options.rules.kernels(model, options.run.custom_ops, feeds, _PROFILED_RUNS) for model in models)
        yield changes_in_words(*profiles, ratio=latency.ratio)
    in_float = [*(layer.node for layer in result.high_precision_layers), *(entry.node for entry in result.float_nodes)]
    if 1 - result.int8_share >= _LEAST_CHANGE:
        where = f", at {listed(quoted(in_float))}" if in_float else ""
        yield f"{1 - result.int8_share:.0%} of the multiply-adds run in float{where}"


def changes_in_words(original: Sequence[Kernel], quantized: Sequence[Kernel], *, ratio: float) -> str:
    """Describe how much time each group of kernels adds or saves.

    `ratio` is the int8 model's measured time divided by the original's. The two profiles are scaled to match it.
    """
    changes = defaultdict[str, float](float)
    for kernels, factor in ((original, -1), (quantized, ratio)):
        total = sum(kernel.seconds for kernel in kernels) or 1
        for kernel in kernels:
            changes[_GROUPS.get(kernel.kind, kernel.op.removeprefix("QLinear"))] += factor * kernel.seconds / total
    layers = changes.pop(_LAYERS, 0)
    added = [group for group in sorted(changes, key=lambda group: -changes[group]) if changes[group] >= _LEAST_CHANGE]
    effect = f"{_LAYERS} {'save' if layers < 0 else 'add'} {abs(layers):.0%} of the original's time"
    if not added:
        return effect
    return f"{effect}, {'but' if layers < 0 else 'and'} " + ", ".join(
        f"{name} adds {changes[name]:.0%}" for name in added[:_MOST_NAMED]
    )
