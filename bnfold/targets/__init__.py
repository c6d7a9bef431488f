"""The runtimes that a model can be quantized for. Each has one file, with its rules and the code to run a model.

Option parsing and `--help` import these files, so they import numpy, onnx and their runtime only inside functions.
"""

from typing import Literal

from bnfold.targets.arm import Arm
from bnfold.targets.onnxruntime import OnnxRuntime
from bnfold.targets.openvino import OpenVino
from bnfold.targets.qnn import Qnn
from bnfold.targets.target import ActivationType, Fallback, Target
from bnfold.targets.tensorrt import TensorRt

__all__ = ["TARGETS", "ActivationType", "Fallback", "Target", "TargetName"]

TargetName = Literal["onnxruntime", "arm", "openvino", "tensorrt", "qnn"]
TARGETS = {target.name: target for target in (OnnxRuntime(), Arm(), OpenVino(), TensorRt(), Qnn())}
