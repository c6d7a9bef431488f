"""Turns the figures of a quantized model into its status, its message and its warnings."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bnfold.analysis.dataflow import Dataflow
from bnfold.model.dtypes import elem_type_of
from bnfold.model.proto import ModelProto
from bnfold.options import QuantizeOptions
from bnfold.quantization.mixed import LEAST_SHARE
from bnfold.quantization.work import uncounted_operators
from bnfold.results import CompareResult, QuantizeResult
from bnfold.runtime.sessions import Session, session_options
from bnfold.wording import counted, listed

_FEW_SAMPLES = 16
SATURATION = (
    "on x86 without VNNI, onnxruntime's uint8 x int8 products saturate unless the session has the entry "
    "session.x64quantprecision=1"
)
# Under this, most models no longer do their job.
_RUINED_DB = 10.0


def with_verdict(result: QuantizeResult, options: QuantizeOptions, prepared: Dataflow) -> QuantizeResult:
    comparison = result.comparison
    assert comparison is not None
    if not comparison.outputs:
        return result
    result = replace(result, warnings=(*result.warnings, *_warnings(result, comparison, options, prepared)))
    figures = f"{comparison.worst_snr_db:.1f} dB with {result.int8_share:.0%} of the multiply-adds in int8"
    if comparison.status == "mismatch":
        return result
    if options.min_snr is not None and (not comparison.ok or result.int8_share < LEAST_SHARE):
        cause = f"--min-snr {options.min_snr:g} can't be met with at least half of the work in int8"
        hint = "lower --min-snr" if not comparison.ok else "leave fewer nodes in float, or leave out --min-snr"
        return replace(result, status="gate-failed", message=f"{cause}; the best found is {figures}; {hint}")
    return replace(result, message=f"{figures}, on {counted(comparison.samples, 'held-out sample')}")


def _warnings(
    result: QuantizeResult, comparison: CompareResult, options: QuantizeOptions, prepared: Dataflow
) -> Iterator[str]:
    if result.verification and not result.verification.ok:
        yield f"the prepared float model was not verified layer by layer: {result.verification.message}"
    if comparison.samples < _FEW_SAMPLES:
        few = f"the figures rest on only {counted(comparison.samples, 'held-out sample')}"
        yield f"{few}, which is too few to trust; give 64 samples or more with --inputs"
    if options.min_snr is None and comparison.worst_snr_db < _RUINED_DB:
        yield f"at {comparison.worst_snr_db:.1f} dB the model hardly works; set a target, such as --min-snr 20"
    if operators := uncounted_operators(prepared):
        yield f"{listed(operators)} stays in float, and the int8 share doesn't count its work"
    if not _saturates_here() and result.int8_share:
        yield f"{SATURATION}, so set that entry if the model will run on such a processor; this one can't show the loss"


def _saturates_here() -> bool:
    """Whether this processor adds two uint8 x int8 products in 16 bits."""
    model = ModelProto(ir_version=7)
    model.opset_import.add(version=13)
    model.graph.node.add(op_type="MatMulInteger", input=["a", "b"], output=["y"])
    feeds = {"a": np.full((4, 16), 255, np.uint8), "b": np.full((16, 4), 127, np.int8)}
    for name, values in feeds.items():
        model.graph.input.add(name=name).type.tensor_type.elem_type = elem_type_of(values)
    model.graph.output.add(name="y")
    return bool(Session(model, session_options(())).run(["y"], feeds, 0)["y"].max() < 255 * 127 * 16)
