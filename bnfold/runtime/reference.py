"""Runs a model in onnx's reference evaluator, for nodes that onnxruntime has no kernel for, such as a float64 Conv."""

from typing import Any

import numpy as np
from onnx import ModelProto
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops.op_conv_transpose import ConvTranspose as UngroupedConvTranspose

from bnfold.graph.dtypes import Array
from bnfold.graph.proto import attribute
from bnfold.kernels import batch_norm, batch_norm_train


class BatchNormalization(OpRun):
    """Replaces the evaluator's BatchNormalization, which raises at opset 7 and is wrong at opsets 9 to 13."""

    op_domain = ""

    def _run(self, x: Array, gamma: Array, beta: Array, mean: Array, var: Array, **_: Any) -> tuple[Array, ...]:
        node = self.onnx_node
        # With spatial=0 each position has parameters of its own, and so counts as a channel.
        data = x.reshape(len(x), gamma.size, -1)
        given = {"gamma": gamma.ravel(), "beta": beta.ravel(), "epsilon": attribute(node, "epsilon", np.float32(1e-5))}
        if not attribute(node, "training_mode") and not any(node.output[1:]):
            y = batch_norm(data, mean=mean.ravel(), var=var.ravel(), **given)
            return (y.reshape(x.shape), *[mean] * len(node.output[1:]))
        momentum = attribute(node, "momentum", 0.9)
        step = batch_norm_train(data, running_mean=mean.ravel(), running_var=var.ravel(), momentum=momentum, **given)
        statistics = (step.running_mean, step.running_var, step.mean, step.var)
        return (step.y.reshape(x.shape), *(vector.astype(mean.dtype) for vector in statistics))[: len(node.output)]


class ConvTranspose(UngroupedConvTranspose):
    """Replaces the evaluator's ConvTranspose, which is correct only for one group."""

    op_domain = ""

    def _run(self, x: Array, weights: Array, bias: Array | None = None, **attributes: Any) -> tuple[Array]:  # type: ignore[override]
        groups = attributes.pop("group")
        run = super()._run
        biases = [None] * groups if bias is None else np.split(bias, groups)
        parts = zip(np.split(x, groups, 1), np.split(weights, groups), biases, strict=True)
        return (np.concatenate([run(*part, group=1, **attributes)[0] for part in parts], 1),)  # type: ignore[no-untyped-call]


def run(model: ModelProto, feeds: dict[str, Any]) -> list[Any]:
    with np.errstate(all="ignore"):
        results: Any = ReferenceEvaluator(model, new_ops=[BatchNormalization, ConvTranspose]).run(None, feeds)
        return list(results)
