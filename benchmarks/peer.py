"""Runs one other tool, as its documentation says to and with its checks off: peer.py TOOL MODEL OUT."""

import sys


def onnxslim(source, target):
    import onnxslim

    onnxslim.slim(source, target)


def onnxsim(source, target):
    import onnx
    import onnxsim

    onnx.save(onnxsim.simplify(source)[0], target)


def onnxoptimizer(source, target):
    import onnx
    import onnxoptimizer

    onnx.save(onnxoptimizer.optimize(onnx.load(source)), target)


def onnxscript(source, target):
    from onnxscript import ir, optimizer

    ir.save(optimizer.optimize(ir.load(source)), target)


def onnxruntime(source, target):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = target
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def plain_run(source, _):
    """Runs the model once in a default onnxruntime session, as a baseline for memory."""
    import numpy as np
    import onnxruntime

    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    session.run(None, {value.name: np.ones(value.shape, np.float32) for value in session.get_inputs()})


SIMPLIFIERS = {tool.__name__: tool for tool in (onnxslim, onnxsim, onnxoptimizer, onnxscript)}
PEERS = SIMPLIFIERS | {"onnxruntime": onnxruntime}
PLAIN_RUN = "one plain run"

if __name__ == "__main__":
    (PEERS | {PLAIN_RUN: plain_run})[sys.argv[1]](*sys.argv[2:])
