"""Scores trained networks in int8, fused and equalized. It downloads them from their publishers.

python benchmarks/int8.py FOLDER [--classifier MODEL.onnx] [NAME ...]

FOLDER keeps the downloads. The score is against the float model, so the pictures need no labels.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from networks import CALIBRATION, TEST, Reader, batches, chosen_models
from onnxruntime.quantization import QuantType, quant_pre_process, quantize_static

import bnfold

# The flags of `fuse`, and whether each channel of the weights gets a scale of its own.
VARIANTS = {
    "Fused": ({}, False),
    "`--equalize`": ({"equalize": True}, False),
    "`--equalize-activations`": ({"equalize_activations": True}, False),
    "Fused, per channel": ({}, True),
    "`--equalize`, per channel": ({"equalize": True}, True),
}


def quantize(path, inputs, per_channel):
    quant_pre_process(path, path, skip_symbolic_shape=True)
    graph = onnx.load(path).graph
    last = [node.name for node in graph.node[-1:] if node.op_type == "Sigmoid"]
    reader = Reader({graph.input[0].name: batch} for batch in inputs)
    quantize_static(
        path, path, reader, per_channel=per_channel, activation_type=QuantType.QUInt8, nodes_to_exclude=last
    )


def runner(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)
    return lambda batch: session.run(None, {session.get_inputs()[0].name: batch})[0].astype(np.float64)


def row(original, inputs, folder):
    """Quantizes each variant of a model, and returns the cells of its table row."""
    runs = [runner(original)]
    added = 0
    for flags, per_channel in VARIANTS.values():
        result = bnfold.fuse(original, folder / "variant.onnx", **flags)
        added += result.equalization.nodes_added if result.equalization else 0
        quantize(result.output, inputs[:CALIBRATION], per_channel)
        runs.append(runner(result.output))
    signal = 0
    noise = np.zeros(len(VARIANTS))
    seconds = np.zeros((TEST, len(VARIANTS)))
    for number, batch in enumerate(inputs[CALIBRATION:]):
        expected = runs[0](batch)
        signal += np.square(expected).sum()
        for variant, run in enumerate(runs[1:]):
            start = time.perf_counter()
            actual = run(batch)
            seconds[number, variant] = time.perf_counter() - start
            noise[variant] += np.square(actual - expected).sum()
    slowdown = np.median(seconds[:, 2] / seconds[:, 0])
    return [*(f"{level:.1f}" for level in 10 * np.log10(signal / noise)), str(added), f"{slowdown:.2f}"]


def main():
    models = chosen_models(__doc__)
    print(f"| Model | {' | '.join(VARIANTS)} | Nodes added | Their int8 time |\n|---|{'--:|' * (len(VARIANTS) + 2)}")
    for path, draw in models.items():
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {path.stem} | {' | '.join(row(path, batches(draw), Path(folder)))} |", flush=True)


if __name__ == "__main__":
    main()
