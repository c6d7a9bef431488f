"""Measures how close a lossy model is to its original. This runs in the child process."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from bnfold.comparison.tally import Tally
from bnfold.errors import InputError
from bnfold.inputs.generated import Inputs, NoInputsError, Shapes
from bnfold.model.proto import ModelProto, text
from bnfold.model.signature import fed_inputs
from bnfold.options import RUN_HINT, CompareOptions, Progress, RunOptions
from bnfold.pairing.diff import Diff
from bnfold.pairing.pairs import pair_by_name
from bnfold.results import CompareResult
from bnfold.runtime.engine import DoesNotRunError
from bnfold.runtime.limits import memory_limit
from bnfold.runtime.whole import read_to_run
from bnfold.wording import listed

_RANDOM_INPUTS = "measured on random inputs; pass --inputs for figures that hold on your data"


@np.errstate(all="ignore")
def compare_files(progress: Progress, original: Path, other: Path, limits: CompareOptions) -> CompareResult:
    options = limits.run
    models = [read_to_run(original), read_to_run(other)]
    _require_same_names(*(model.proto for model in models))
    diff = Diff.of(models[0], models[1], pair_by_name(models[0].proto, models[1].proto))
    inputs = Inputs(diff.original, options, Tally(diff, options).sizer)
    try:
        measured = inputs.at_first_size_that_runs(
            lambda shapes: _measured(diff, inputs, shapes, options, progress), DoesNotRunError
        )
        return _gated(measured, limits)
    except (NoInputsError, DoesNotRunError) as error:
        return CompareResult("unverified", f"{error}; {RUN_HINT}")


def _require_same_names(original: ModelProto, other: ModelProto) -> None:
    """Types may differ, as they do in a float16 model."""
    for role, values in (("input", fed_inputs), ("output", lambda model: model.graph.output)):
        if odd := {each.name for each in values(original)} ^ {each.name for each in values(other)}:
            names = listed(f"`{name}`" for name in sorted(map(text, odd)))
            raise InputError(f"only one of the models has the {role} {names}; name a model and a version of it")


def _measured(diff: Diff, inputs: Inputs, shapes: Shapes, options: RunOptions, progress: Progress) -> CompareResult:
    tally, batches = Tally(diff, options), 0
    for batches, sample in enumerate(inputs.samples(shapes), 1):
        progress(f"comparing: {sample.place}" if sample.place else "comparing", sample.share_done)
        shapes = sample.shapes if batches == 1 else shapes
        with memory_limit(2 * diff.weight_bytes, sample.nbytes):
            tally.add(sample)
    outputs = tuple(tally.outputs())
    warnings = [] if options.inputs else [_RANDOM_INPUTS]
    if skipped := [text(name) for name in diff.original.outputs if not tally.closeness[name].has_evidence]:
        lack = f"the output {listed(f'`{name}`' for name in skipped)} holds no finite numbers on these inputs"
        if not outputs:
            return CompareResult("unverified", f"{lack}; {RUN_HINT}")
        warnings.append(f"{lack}, and was not compared")
    message = f"measured on {'your data' if options.inputs else 'random inputs'}"
    return CompareResult(
        "ok", message, outputs, tuple(tally.layers()), tuple(warnings), shapes, batches, inputs.assumed
    )


def _gated(result: CompareResult, limits: CompareOptions) -> CompareResult:
    least_snr, least_share = limits.min_snr, limits.min_agreement
    shares = {each.tensor: each.agreement for each in result.outputs if each.agreement is not None}
    if result.ok and least_share is not None and not shares:
        raise InputError("no output holds class scores, so --min-agreement can't apply; use --min-snr")
    failures = [
        f"`{each.tensor}` has {each.snr_db:.2f} dB, under --min-snr {least_snr:g}"
        for each in result.outputs
        if least_snr is not None and each.snr_db < least_snr
    ] + [
        f"`{name}` agrees on a share of {share:.4g}, under --min-agreement {least_share:g}"
        for name, share in shares.items()
        if least_share is not None and share < least_share
    ]
    if not failures:
        return result
    return replace(result, status="gate-failed", message=f"{listed(failures, '; ')}; see the layers that lose most")
