"""Scores `bnfold quantize` beside onnxruntime's quantize_static and NNCF, on trained networks.

python benchmarks/quantizers.py FOLDER [--classifier MODEL.onnx] [NAME ...]

Each tool gets the same 64 pictures, and is scored on 64 others against the float model. FOLDER keeps the downloads.
"""

import contextlib
import io
import tempfile
import time
from pathlib import Path

import nncf
import numpy as np
import onnx
import onnxruntime
from networks import TEST, Reader, batches, chosen_models
from onnxruntime.quantization import QuantType, quant_pre_process, quantize_static

import bnfold

GIVEN = 64


def with_bnfold(source, target, inputs):
    bnfold.quantize(source, target, inputs=inputs[:, 0])


def with_quantize_static(source, target, inputs):
    quant_pre_process(source, target, skip_symbolic_shape=True)
    reader = Reader(onnx.load(target).graph.input[0].name, inputs)
    quantize_static(target, target, reader, per_channel=True, activation_type=QuantType.QUInt8)


def with_nncf(source, target, inputs):
    quant_pre_process(source, target, skip_symbolic_shape=True)
    model = onnx.load(target)
    data = nncf.Dataset([{model.graph.input[0].name: each} for each in inputs])
    with contextlib.redirect_stdout(io.StringIO()):
        onnx.save(nncf.quantize(model, data, preset=nncf.QuantizationPreset.MIXED), target)


TOOLS = {"bnfold": with_bnfold, "`quantize_static`": with_quantize_static, "NNCF": with_nncf}


def session(model, optimize):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def outputs_and_seconds(model, inputs, optimize):
    opened, outputs, seconds = session(model, optimize), [], []
    for batch in inputs:
        start = time.perf_counter()
        outputs.append(opened.run(None, {opened.get_inputs()[0].name: batch})[0])
        seconds.append(time.perf_counter() - start)
    return np.float64(outputs), np.median(seconds)


def int8_share(model, batch):
    """Of the multiply-adds, those in layers that read and write 8-bit tensors alone."""
    nodes, probed = model.graph.node, onnx.ModelProto.FromString(model.SerializeToString())
    layers = [node for node in nodes if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")]
    names = sorted({name for node in layers for name in (*node.input[:2], node.output[0])})
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = session(probed, False).run(names, {model.graph.input[0].name: batch})
    shapes = {name: value.shape for name, value in zip(names, values, strict=True)}
    read = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    written = {node.input[0] for node in nodes if node.op_type == "QuantizeLinear"}
    written |= {node.input[0] for node in nodes if node.op_type in ("Clip", "Relu") and node.output[0] in written}
    work, inside = [], []
    for node in layers:
        data, weights, result = (shapes[name] for name in (*node.input[:2], node.output[0]))
        depth = np.prod(weights[1:]) if "Conv" in node.op_type else data[-1]
        work.append(np.prod(data if node.op_type == "ConvTranspose" else result) * depth)
        inside.append(read.issuperset(node.input[:2]) and node.output[0] in written)
    return np.average(inside, weights=work)


def main():
    models = chosen_models(__doc__)
    print(
        "| Model | Tool | dB | dB in a default session | Int8 share | Size | Latency |\n|---|---|--:|--:|--:|--:|--:|"
    )
    for path, draw in models.items():
        given, unseen = np.split(batches(draw, GIVEN + TEST), [GIVEN])
        expected, float_seconds = outputs_and_seconds(onnx.load(path), unseen, True)
        for name, tool in TOOLS.items():
            with tempfile.TemporaryDirectory() as folder:
                tool(path, target := Path(folder, "int8.onnx"), given)
                model, size = onnx.load(target), target.stat().st_size / path.stat().st_size
            (spelled, _), (deployed, seconds) = (outputs_and_seconds(model, unseen, each) for each in (False, True))
            levels = [np.square(expected).sum() / np.square(each - expected).sum() for each in (spelled, deployed)]
            shares = (int8_share(model, unseen[0]), size, seconds / float_seconds)
            cells = [*(f"{10 * np.log10(each):.1f}" for each in levels), *(f"{each:.2f}" for each in shares)]
            print(f"| {path.stem} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
