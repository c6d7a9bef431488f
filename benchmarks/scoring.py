"""Scores a quantized model against its original, with onnxruntime alone."""

import time

import numpy as np
import onnx
import onnxruntime

# The number of samples that each quantizer gets.
GIVEN = 64
LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger")


def session(model, optimize=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def decibels_and_latency(original, quantized, feeds):
    """Returns the quantized model's signal-to-noise ratio, and its latency relative to the original's.

    Both models run in default sessions, in turn on each sample.
    """
    sessions = [session(original), session(quantized)]
    signal = noise = 0
    ratios = []
    for feed in feeds:
        outputs, seconds = [], []
        for opened in sessions:
            start = time.thread_time()
            outputs.append(np.float64(opened.run(None, feed)[0]))
            seconds.append(time.thread_time() - start)
        signal += np.square(outputs[0]).sum()
        noise += np.square(outputs[1] - outputs[0]).sum()
        ratios.append(seconds[1] / seconds[0])
    return 10 * np.log10(signal / noise), np.median(ratios)


def int8_share(model, feed):
    """Returns the share of the multiply-adds that are in layers for which onnxruntime has an integer kernel."""
    nodes = model.graph.node
    probed = onnx.ModelProto.FromString(model.SerializeToString())
    layers = [node for node in nodes if node.op_type in LAYERS]
    names = sorted({name for node in layers for name in (*node.input[:2], node.output[0])})
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    shapes = {name: value.shape for name, value in zip(names, session(probed, False).run(names, feed), strict=True)}
    read = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    written = {node.input[0] for node in nodes if node.op_type == "QuantizeLinear"}
    written |= {node.input[0] for node in nodes if node.op_type in ("Clip", "Relu") and node.output[0] in written}
    work, inside = [], []
    for node in layers:
        data, weights, result = (shapes[name] for name in (*node.input[:2], node.output[0]))
        depth = np.prod(weights[1:]) if "Conv" in node.op_type else data[-1]
        work.append(np.prod(data if node.op_type == "ConvTranspose" else result) * depth)
        has_kernel = node.op_type in ("Gemm", "MatMul") or (node.op_type == "Conv" and node.output[0] in written)
        inside.append(node.op_type == "MatMulInteger" or (has_kernel and read.issuperset(node.input[:2])))
    return np.average(inside, weights=work)
