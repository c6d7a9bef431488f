"""Quantizes models as a user would, and measures them with onnxruntime and float64 alone."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from tests.helpers.nets import fed_inputs, run

SIZES = np.float32([0.1, 1, 10, 100, 1000, 10000])


def snr(expected, actual, axis=None):
    """Returns the signal-to-noise ratio in dB, with the signal measured about each channel's mean.

    By default, the channels are axis 1 of an image, and otherwise the last axis.
    """
    expected, actual = np.float64(expected), np.float64(actual)
    axis = (1 if expected.ndim > 3 else -1) if axis is None else axis
    channels = np.moveaxis(expected, axis, -1).reshape(-1, expected.shape[axis])
    signal = np.square(channels - channels.mean(0 if len(channels) > 1 else None)).sum()
    return 10 * np.log10(signal / np.square(actual - expected).sum())


def snr_about_zero(expected, actual):
    """Returns the signal-to-noise ratio in dB with no mean removed, as inner tensors are measured."""
    expected, actual = np.float64(expected), np.float64(actual)
    return 10 * np.log10(np.square(expected).sum() / np.square(actual - expected).sum())


def output_of(model, x):
    return run(model, {fed_inputs(model)[0].name: x})[0]


def quantized(model, x, **options):
    """Quantizes a model with onnxruntime's `quantize_static`, calibrated on `x`."""
    batches = iter([{fed_inputs(model)[0].name: x}])
    reader = type("Reader", (CalibrationDataReader,), {"get_next": lambda _: next(batches, None)})()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantize_static(source, target, reader, **{"activation_type": QuantType.QUInt8} | options)
        logging.disable(logging.NOTSET)
        return onnx.load(target)


def standardizing(n, spelling="Sub"):
    """Builds a network that first standardizes `raw_features`, with a Sub, a Mul or a BatchNormalization."""
    x = n.input("batch", 6)
    if spelling == "Sub":
        x = n.Div(n.Sub(x, 3 * SIZES), SIZES)
    elif spelling == "Mul":
        x = n.Add(n.Mul(x, 1 / SIZES), np.full(6, -3, np.float32))
    else:
        x = n.bn(x, 6, 1, 0, 3 * SIZES, SIZES**2)
    return n.Gemm(n.Relu(n.Gemm(x, n.normal(6, 16), n.normal(16))), n.normal(16, 4))


def raw_features(count, seed=0):
    return (normal(count, 6, seed=seed) + 3) * SIZES


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def features(n, channels=8):
    """Builds two Conv and Relu layers on an input of the shape ["batch", 3, 8, 8]."""
    x = n.Relu(n.padded_conv(n.input("batch", 3, 8, 8), channels=(3, channels)))
    return n.Relu(n.padded_conv(x, channels=(channels, channels)))


def detector(n):
    """Builds a detector whose one output, and so one scale, holds both boxes up to 640 and scores up to 1."""
    x = features(n)
    boxes = n.Mul(n.Sigmoid(n.conv(x, channels=(8, 4))), 640.0)
    return n.Concat(boxes, n.Sigmoid(n.conv(x, channels=(8, 6))), axis=1)
