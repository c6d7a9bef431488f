"""The steps of `quantize`, in order. This runs in the child process. docs/int8.md explains the method."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from bnfold.analysis.dataflow import Dataflow
from bnfold.analysis.operators import LAYERS, LINEAR
from bnfold.analysis.qdq import quantized_nodes
from bnfold.comparison.outputs import OutputErrors, OutputForms
from bnfold.comparison.steps import compare_models, runner_for
from bnfold.errors import InputError
from bnfold.inputs.data import Sample
from bnfold.inputs.generated import Inputs
from bnfold.inputs.spool import spooled
from bnfold.model.dtypes import FLOAT, FLOATS
from bnfold.model.io.read import load, load_to_run
from bnfold.model.proto import ModelProto, all_nodes, label, text
from bnfold.options import CompareOptions, Progress, QuantizeOptions, RunOptions, VerifyOptions
from bnfold.pairing.distance import is_float
from bnfold.quantization.mixed import Mixed, mixed_precision
from bnfold.quantization.plain import PlainSearch
from bnfold.quantization.preparation import Prepared, prepared_models
from bnfold.quantization.samples import GROUP, Split
from bnfold.quantization.sensitivity import NoiseMeter
from bnfold.quantization.verdict import with_verdict
from bnfold.quantization.work import int8_share, shares_of_work
from bnfold.results import CompareResult, FloatNode, QuantizeResult, TradeOff, VerifyResult
from bnfold.runtime.batching import BatchSizer
from bnfold.runtime.runners import StagedRunner
from bnfold.runtime.sessions import DoesNotRunError
from bnfold.verification.steps import verify_files

# Other samples give a figure that differs by about this much, so the choice aims higher than the target.
_MARGIN_DB = 0.5
_LARGEST_BYTES = 1 << 30

_Models = Sequence[Future[Prepared | None]]


@np.errstate(all="ignore")
def quantize_file(progress: Progress, path: Path, output: Path, options: QuantizeOptions) -> QuantizeResult:
    """Writes `output` only if the result is ok. Its folder also takes temporary files."""
    original = Dataflow.of(load_to_run(path))
    _require_quantizable(original)
    runner = runner_for([original], options.run)
    inputs = Inputs(original, options.run, BatchSizer(runner))
    try:
        with ThreadPoolExecutor(1) as pool:
            # Folding and equalizing go on while onnxruntime runs the original and calibrates.
            pending = prepared_models(load_to_run(path), options)
            models = [pool.submit(next, pending, None) for _ in ("fused", "equalized")]
            result, proto = _Job(runner, inputs, options, output.parent, progress).best_attempt(models)
    except DoesNotRunError as error:
        return QuantizeResult("unverified", f"{error}; {options.run.hint}")
    if result.status == "ok":
        output.write_bytes(proto.SerializeToString())
    return replace(result, bytes_before=original.model.file_bytes, bytes_after=proto.ByteSize())


def _require_quantizable(flow: Dataflow) -> None:
    nodes = list(all_nodes(flow.model.proto))
    if found := next(iter(quantized_nodes(nodes)), None):
        cause = f"the model is quantized already: it has the {found.op_type} `{label(found)}`"
        raise InputError(f"{cause}; name its float original, or measure it with `bnfold compare`")
    if found := next((each for each in nodes if each.op_type in LAYERS - LINEAR), None):
        cause = f"onnxruntime's quantizer refuses the {found.op_type} `{label(found)}`"
        raise InputError(f"{cause}; name the model as it was before --target onnxruntime or onnxruntime's optimizer")
    types = {each.data_type for each in flow.stored.values() if len(each.dims) > 1 and each.data_type in FLOATS}
    if (types and FLOAT not in types) or not any(each.op_type in LINEAR for each in nodes):
        raise InputError("the model has no Conv, Gemm or MatMul in float32 to quantize; export it in float32")
    if flow.model.file_bytes > _LARGEST_BYTES:
        cause = "the model is over 1 GiB, and quantizing holds it in memory several times"
        raise InputError(f"{cause}; run `bnfold fuse`, and then onnxruntime's quantize_static")


class _Job:
    def __init__(
        self, runner: StagedRunner, inputs: Inputs, options: QuantizeOptions, folder: Path, progress: Progress
    ) -> None:
        self._runner, self._inputs, self._options = runner, inputs, options
        self._original, self._folder, self._progress = runner.flow, folder, progress

    def best_attempt(self, models: _Models) -> tuple[QuantizeResult, ModelProto]:
        """If the held-out samples fall short, they join those that choose, and it all starts again with others."""
        margin_db = _MARGIN_DB
        for turn in range(GROUP - 1):
            split = Split(self._inputs, self._original.model.proto, BatchSizer(self._runner), turn)
            if next(split.held_out(), None) is None:
                if turn:
                    break
                cause = "--inputs gives only one sample, or one batch of a fixed size, so none is left to judge on"
                raise InputError(f"{cause}; give several, and at best 64 or more")
            result, proto, missed_db = self._attempt(models, split, margin_db)
            result = replace(result, attempts=turn + 1)
            if not missed_db:
                break
            margin_db += missed_db
        return result, proto

    def _attempt(self, models: _Models, split: Split, margin_db: float) -> tuple[QuantizeResult, ModelProto, float]:
        """Also returns by how much the held-out samples missed a target that the others reached."""
        options, progress = self._options, self._progress
        progress("running the original")
        kept = split.for_choosing()
        meter = self._meter(list(kept.values()))
        progress("folding")
        search = PlainSearch(meter, options, self._folder, progress)
        others = (each for number, each in enumerate(split.calibration()) if number not in kept)
        plain = search.best(filter(None, (each.result() for each in models)), map(_checked, others))
        prepared, first = plain.recipe.prepared, meter.references[0].sample
        verification = self._verified(prepared, first)
        if verification and verification.status == "mismatch":
            message = f"the prepared float model differs from the original: {verification.message}"
            return QuantizeResult("mismatch", message, verification=verification), plain.proto, 0
        work, mixed = shares_of_work(prepared.flow, plain.recipe.calibration.shapes), Mixed(plain.proto)
        aim_db = -np.inf if options.min_snr is None else options.min_snr + margin_db
        if plain.choice.snr_db < aim_db:
            mixed = mixed_precision(plain, aim_db, meter, work, self._original, progress)
        proto = _with_metadata(mixed.proto, prepared.proto)
        comparison, float_nodes = self._judged(proto, split), plain.recipe.calibration.float_nodes()
        result = QuantizeResult(
            comparison.status,
            comparison.message,
            comparison,
            int8_share=(share := int8_share(Dataflow.of(load(proto)), work)),
            fallback=options.fallback,
            high_precision=mixed.high_precision,
            float_nodes=tuple(FloatNode(*each) for each in float_nodes.items()),
            nodes_to_exclude=tuple(dict.fromkeys((*float_nodes, *mixed.nodes))),
            calibration_samples=plain.recipe.calibration.samples,
            preparation=tuple(prepared.steps),
            choices=search.choices(plain),
            trade_offs=mixed.trade_offs or (TradeOff(0, share, plain.choice.snr_db, True),),
            verification=verification,
            warnings=tuple(prepared.warnings),
        )
        reached_db = next(each.snr_db for each in result.trade_offs if each.chosen)
        is_retried = comparison.status == "gate-failed" and reached_db >= aim_db
        missed_db = min(reached_db, aim_db + 3) - comparison.worst_snr_db - margin_db + _MARGIN_DB if is_retried else 0
        return with_verdict(result, options, prepared.flow), proto, missed_db

    def _meter(self, samples: list[Sample]) -> NoiseMeter:
        forms = OutputForms(self._runner)
        tally, references = OutputErrors(forms), []
        for sample in map(_checked, samples):
            references.append(reference := forms.run(sample))
            tally.add(reference, reference.outputs)
            for name, values in reference.outputs.items():
                if is_float(values) and np.isnan(values).any():
                    cause = f"the original gives NaN in `{text(name)}` on {sample.kind}"
                    raise InputError(f"{cause}; prepare the data as the model expects it")
        if not list(tally.results()):
            raise InputError("no output holds finite numbers on --inputs, so nothing can be measured; give other data")
        self._runner.engine.close_sessions()
        return NoiseMeter(tally.parts, references)

    def _verified(self, prepared: Prepared, sample: Sample) -> VerifyResult | None:
        if not prepared.steps:
            return None
        self._progress("verifying the prepared float model")
        path = self._folder / "prepared.onnx"
        path.write_bytes(prepared.proto.SerializeToString())
        assert self._original.model.path
        with spooled(sample.feeds, "inputs") as data:
            run = RunOptions(data, custom_ops=self._options.run.custom_ops, inputs_are_from_memory=True)
            return verify_files(lambda *_: None, [self._original.model.path, path], VerifyOptions(run), True)

    def _judged(self, proto: ModelProto, split: Split) -> CompareResult:
        path = self._folder / "candidate.onnx"
        path.write_bytes(proto.SerializeToString())
        options = CompareOptions(self._options.run, self._options.min_snr)
        samples = map(_checked, split.held_out())
        result = compare_models(self._progress, [self._original.model, load_to_run(path)], options, samples=samples)
        return replace(result, assumed=self._inputs.assumed)


def _checked(sample: Sample) -> Sample:
    for name, values in sample.feeds.items():
        if is_float(values) and np.isnan(values).any():
            raise InputError(f"the input `{text(name)}` has NaN in {sample.kind}; remove those samples from --inputs")
    return sample


def _with_metadata(quantized: ModelProto, source: ModelProto) -> ModelProto:
    """The quantizer names itself as the producer, and keeps the types of tensors that are gone."""
    result = ModelProto()
    result.CopyFrom(source)
    for name in ("node", "initializer", "value_info"):
        result.graph.ClearField(name)
    result.graph.node.extend(quantized.graph.node)
    result.graph.initializer.extend(quantized.graph.initializer)
    made = {name for node in quantized.graph.node for name in node.output}
    result.graph.value_info.extend(each for each in source.graph.value_info if each.name in made)
    return result
