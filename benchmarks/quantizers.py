"""Scores `bnfold quantize` beside onnxruntime's quantizers and NNCF, on trained networks.

python benchmarks/quantizers.py FOLDER [--classifier MODEL.onnx] [NAME ...]

Each tool gets the same 64 samples, and is scored on 64 others against the float model. FOLDER keeps the downloads.
"""

import contextlib
import io
import tempfile
import time
from pathlib import Path

import nncf
import onnx
from networks import FURTHER_MODELS, MODELS, TEST, Reader, chosen_models, feeds_for, sentences
from onnxruntime.quantization import QuantType, quant_pre_process, quantize_dynamic, quantize_static
from scoring import GIVEN, decibels_and_latency, int8_share

import bnfold


def with_bnfold(source, target, feeds, _):
    bnfold.quantize(source, target, inputs=feeds, min_snr="none", fallback="none")


def preprocessed(source, target):
    """Prepares a model for onnxruntime's quantizer, at opset 13 or later, which per-channel scales need."""
    model = onnx.load(source)
    onnx.save(onnx.version_converter.convert_version(model, max(13, model.opset_import[0].version)), target)
    quant_pre_process(target, target, skip_symbolic_shape=True)
    return target


def with_quantize_static(source, target, feeds, _):
    quantize_static(
        preprocessed(source, target), target, Reader(feeds), per_channel=True, activation_type=QuantType.QUInt8
    )


def with_nncf(source, target, feeds, is_transformer):
    model = onnx.load(preprocessed(source, target))
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    with contextlib.redirect_stdout(io.StringIO()):
        onnx.save(
            nncf.quantize(model, nncf.Dataset(feeds), preset=nncf.QuantizationPreset.MIXED, model_type=kind), target
        )


def with_quantize_dynamic(source, target, *_):
    quantize_dynamic(source, target, per_channel=True, reduce_range=True)


TOOLS = {"bnfold": with_bnfold, "`quantize_static`": with_quantize_static, "NNCF": with_nncf}


def main():
    models = chosen_models(__doc__, MODELS | FURTHER_MODELS)
    print("| Model | Tool | dB | Int8 share | Size | Latency | Seconds to quantize |\n|---|---|--:|--:|--:|--:|--:|")
    for path, draw in models.items():
        feeds = feeds_for(path, draw, GIVEN + TEST)
        is_transformer = draw is sentences
        tools = TOOLS | {"`quantize_dynamic`": with_quantize_dynamic} if is_transformer else TOOLS
        for name, tool in tools.items():
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                tool(path, target := Path(folder, "int8.onnx"), feeds[:GIVEN], is_transformer)
                seconds = time.perf_counter() - start
                model = onnx.load(target)
                size = target.stat().st_size
            level, latency = decibels_and_latency(onnx.load(path), model, feeds[GIVEN:])
            ratios = " | ".join(
                f"{ratio:.2f}" for ratio in (int8_share(model, feeds[0]), size / path.stat().st_size, latency)
            )
            print(f"| {path.stem} | {name} | {level:.1f} | {ratios} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
