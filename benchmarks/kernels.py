"""Times each kernel, with `out=`, against its textbook NumPy expression and onnxruntime's operator, on 50 MB."""

from statistics import median
from time import perf_counter

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from bnfold import kernels

ROUNDS, EPSILON = 15, np.float32(1e-5)
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def operator(op_type, x, *parameters, outputs=1, **attributes):
    tensors = [numpy_helper.from_array(values, f"p{number}") for number, values in enumerate(parameters)]
    node = helper.make_node(op_type, ["x", *(tensor.name for tensor in tensors)], list("yab")[:outputs], **attributes)
    x_info, y_info = (helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name in "xy")
    graph = helper.make_graph([node], op_type, [x_info], [y_info], tensors)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x})[0]


def normalized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + EPSILON)


def gradients(dy, x, mean, var, gamma, axes, parameter_axes):
    std = np.sqrt(var + EPSILON)
    x_hat, d_hat = (x - mean) / std, dy * gamma
    dx = (d_hat - d_hat.mean(axes, keepdims=True) - x_hat * (d_hat * x_hat).mean(axes, keepdims=True)) / std
    return dx, (dy * x_hat).sum(parameter_axes), dy.sum(parameter_axes)


def batch_cases():
    x, dy, out = (normal(16, 256, 56, 56) for _ in range(3))
    axes = (0, 2, 3)
    gamma, beta, mean, var = parameters = normal(256), normal(256), x.mean(axes), x.var(axes)
    g, b, m, v = (values.reshape(-1, 1, 1) for values in parameters)
    affine = {"gamma": gamma, "beta": beta, "out": out}
    yield (
        "batch_norm",
        lambda: kernels.batch_norm(x, mean=mean, var=var, **affine),
        lambda: g * (x - m) / np.sqrt(v + EPSILON) + b,
        operator("BatchNormalization", x, *parameters),
    )
    yield (
        "batch_norm_train",
        lambda: kernels.batch_norm_train(x, running_mean=mean, running_var=var, **affine),
        lambda: g * normalized(x, axes) + b,
        operator("BatchNormalization", x, *parameters, outputs=3, training_mode=1),
    )
    yield (
        "batch_norm_backward",
        lambda: kernels.batch_norm_backward(dy, x, mean=mean, var=var, gamma=gamma, out=out),
        lambda: gradients(dy, x, m, v, g, axes, axes),
        None,
    )


def layer_cases():
    x, dy, out = (normal(32, 512, 768) for _ in range(3))
    gamma, beta, mean, var = normal(768), normal(768), x.mean(-1), x.var(-1)
    yield (
        "layer_norm",
        lambda: kernels.layer_norm(x, gamma=gamma, beta=beta, out=out),
        lambda: gamma * normalized(x, -1) + beta,
        operator("LayerNormalization", x, gamma, beta),
    )
    yield (
        "layer_norm_backward",
        lambda: kernels.layer_norm_backward(dy, x, mean=mean, var=var, gamma=gamma, out=out),
        lambda: gradients(dy, x, mean[..., None], var[..., None], gamma, -1, (0, 1)),
        None,
    )


def fuse_cases():
    weights, out = normal(1360, 1024, 3, 3), normal(1360, 1024, 3, 3)
    gamma, var = normal(1360), normal(1360) ** 2
    yield (
        "fuse_conv",
        lambda: kernels.fuse_conv(weights, mean=gamma, var=var, gamma=gamma, out=out),
        lambda: gamma.reshape(-1, 1, 1, 1) * weights / np.sqrt(var + EPSILON).reshape(-1, 1, 1, 1),
        None,
    )


def first(result):
    return result[0] if isinstance(result, tuple) else result


def milliseconds(function):
    start = perf_counter()
    function()
    return 1000 * (perf_counter() - start)


def main():
    print(
        "| Kernel | bnfold, ms | Textbook, ms | Times as fast | onnxruntime on one thread, ms |\n|---|--:|--:|--:|--:|"
    )
    for cases in (fuse_cases, batch_cases, layer_cases):
        for name, *functions in cases():
            functions = [function for function in functions if function]
            for other in functions[1:]:
                np.testing.assert_allclose(first(functions[0]()), first(other()), rtol=1e-3, atol=1e-3)
            rounds = [[milliseconds(function) for function in functions] for _ in range(ROUNDS)]
            ours, textbook, *runtime = map(median, zip(*rounds, strict=True))
            cells = [f"{figure:.1f}" for figure in (ours, textbook, textbook / ours, *runtime)]
            print(f"| `{name}` | {' | '.join(cells)} |{' |' * (not runtime)}")


if __name__ == "__main__":
    main()
