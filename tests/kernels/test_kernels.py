"""The kernels, judged by Arm's compiled reference, onnxruntime, float64 arithmetic and finite differences."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import bnfold
from bnfold import kernels
from tests.helpers.nets import ROOT, Net, assert_close, constants, run

# Made by Arm Compute Library's compiled reference, in float32 and ONNX layout.
ARM = np.load(ROOT / "tests/kernels/arm_reference.npz")
TOLERANCES = {np.float64: 1e-12, np.float32: 3e-6, np.float16: 1e-3, ml_dtypes.bfloat16: 8e-3}
# Within one block and over many, with long rows and short ones.
LAYOUTS = [
    ((6, 5), 1),
    ((3, 4, 5, 6), 1),
    ((3, 4, 5, 6), -1),
    ((3, 5, 150, 150), 1),
    ((70, 40, 30), 2),
    ((3, 70000), 0),
]


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def strided(array):
    return np.repeat(array.T, 2, axis=0)[::2].T


def parameters(channels, *names):
    values = {name: normal(channels, seed=seed) for seed, name in enumerate(names)}
    return {name: np.abs(value) + 0.5 if "var" in name else value for name, value in values.items()}


def textbook(x, axes, gamma=1.0, beta=0.0, rms=False, mean=None, var=None):
    """Normalization over `axes` in float64; the other arguments already broadcast."""
    x = x.astype(np.float64)
    mean = (0 if rms else x.mean(axes, keepdims=True)) if mean is None else mean
    var = ((x - mean) ** 2).mean(axes, keepdims=True) if var is None else np.float64(var)
    return (x - mean) / np.sqrt(var + 1e-5) * gamma + beta


def other_axes(shape, axis):
    return tuple(other for other in range(len(shape)) if other != axis % len(shape))


def slope(function, at, direction):
    return (function(at + 1e-6 * direction) - function(at - 1e-6 * direction)) / 2e-6


@pytest.mark.parametrize("layer", ["conv", "pointwise", "depthwise"])
def test_arms_bits_from_the_kernel_and_from_fuse(layer):
    given = {name: ARM[f"{layer}_{name}"] for name in ("weights", "bias", "gamma", "beta", "mean", "var", "epsilon")}
    expected = [ARM[f"{layer}_fused_{name}"].tobytes() for name in ("weights", "bias")]
    assert [array.tobytes() for array in kernels.fuse_conv(**given)] == expected

    weights, bias, *statistics, epsilon = given.values()
    net, group = Net(), len(weights) if layer == "depthwise" else 1
    conv = net.Conv(net.input(1, weights.shape[1] * group, 8, 8), weights, bias, group=group)
    model = net.model(net.BatchNormalization(conv, *statistics, epsilon=float(epsilon)))
    assert [array.tobytes() for array in constants(bnfold.fuse(model, verify=False).model).values()] == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_streamed_weights_have_arms_order_and_one_rounding(save, dtype):
    weights, given = normal(700, 400, 1, 1, dtype=dtype), parameters(700, "gamma", "beta", "mean", "var")
    gamma, std = (vector.reshape(-1, 1, 1, 1) for vector in (given["gamma"], np.sqrt(given["var"] + np.float32(1e-5))))
    expected = (gamma * weights.astype(np.float32) / std).astype(dtype).tobytes()
    assert kernels.fuse_conv(weights, **given).weights.tobytes() == expected
    net = Net(dtype, opset=22, ir=10)
    path = save(net.model(net.BatchNormalization(net.Conv(net.input(1, 400, 1, 1), weights), *given.values())))
    assert expected in bnfold.fuse(path, verify=False).output.read_bytes()


def test_fuse_conv_on_another_axis_in_place():
    weights, given = normal(4, 4, 3), parameters(4, "mean", "var")
    expected = weights / np.sqrt(given["var"].astype(float) + 1e-5)[:, None]
    assert kernels.fuse_conv(weights, axis=1, out=weights, **given).weights is weights
    assert_close(weights, expected.astype(np.float32), 3e-7)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
def test_batch_norm_in_float64_terms(shape, axis, dtype):
    x, given = normal(*shape, dtype=dtype), parameters(shape[axis], "gamma", "beta", "mean", "var")
    axes = other_axes(shape, axis)
    spread = {name: np.expand_dims(value, axes) for name, value in given.items()}
    assert_close(
        kernels.batch_norm(x, axis=axis, **given), textbook(x, axes, **spread).astype(dtype), TOLERANCES[dtype]
    )

    mean, var = given.pop("mean"), given.pop("var")
    step = kernels.batch_norm_train(x, axis=axis, running_mean=mean, running_var=var, momentum=0.75, **given)
    assert_close(step.y, textbook(x, axes, spread["gamma"], spread["beta"]).astype(dtype), TOLERANCES[dtype])
    expected = 0.75 * var.astype(float) + 0.25 * x.astype(float).var(axes)
    assert_close(step.running_var, expected.astype(np.float64 if dtype == np.float64 else np.float32), 3e-6)


@pytest.mark.parametrize("clip", [(0, None), (0, 0.5), (-0.5, 0.25), (None, 0.25)])
def test_batch_norm_and_clip_match_onnxruntime(clip):
    net, x, given = Net(), normal(2, 4, 5), parameters(4, "gamma", "beta", "mean", "var")
    bounds = ["" if bound is None else float(bound) for bound in clip]
    model = net.model(net.Clip(net.BatchNormalization(net.input(2, 4, 5), *given.values()), *bounds))
    assert_close(kernels.batch_norm(x, clip=clip, **given), run(model, {"x1": x})[0], 3e-6)


def test_training_matches_onnxruntime():
    net, x, given = Net(), normal(3, 4, 5), parameters(4, "gamma", "beta", "running_mean", "running_var")
    model = net.model(*net.BatchNormalization(net.input(3, 4, 5), *given.values(), training_mode=1, outputs=3))
    step = kernels.batch_norm_train(x, **given)
    for actual, expected in zip((step.y, step.running_mean, step.running_var), run(model, {"x1": x}), strict=True):
        assert_close(actual, expected, 3e-6)


def test_layer_norm_matches_onnxruntime():
    net, x, given = Net(opset=23, ir=10), normal(3, 4, 50), parameters(50, "gamma", "beta")
    data = net.input(3, 4, 50)
    model = net.model(
        *net.LayerNormalization(data, *given.values(), outputs=2), net.RMSNormalization(data, given["gamma"])
    )
    y, mean, rms = run(model, {data: x})
    assert_close(kernels.layer_norm(x, **given).y, y, 3e-6)
    assert_close(kernels.layer_norm(x, **given).mean, mean[..., 0], 3e-6)
    assert_close(kernels.layer_norm(x, gamma=given["gamma"], rms=True).y, rms, 3e-6)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [(7,), (300, 500), (2, 3, 70000)])
@pytest.mark.parametrize("rms", [False, True])
def test_layer_norm_in_float64_terms(shape, dtype, rms):
    x, given = normal(*shape, dtype=dtype), parameters(shape[-1], "gamma", "beta")
    result = kernels.layer_norm(x, rms=rms, **given)
    assert_close(result.y, textbook(x, -1, rms=rms, **given).astype(dtype), TOLERANCES[dtype])
    assert (result.var.shape, result.var.dtype) == (shape[:-1], np.float64 if dtype == np.float64 else np.float32)


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
def test_variance_survives_a_distant_mean(shape, axis):
    x = normal(*shape) + np.float32(1000)
    step = kernels.batch_norm_train(x, axis=axis, **parameters(shape[axis], "running_mean", "running_var"))
    np.testing.assert_allclose(step.var, x.astype(float).var(other_axes(shape, axis)), rtol=1e-5)
    np.testing.assert_allclose(kernels.layer_norm(x).var, x.astype(float).var(-1), rtol=1e-5)


def test_layer_norm_scales_post_operations_and_saturation():
    x, other = normal(300, 400), normal(400, seed=1)
    given = {"mean": normal(300), "var": np.abs(normal(300)) + 1}
    exact = (
        np.maximum(textbook(x, -1, **{name: value[:, None] for name, value in given.items()}) * 3 + other, -5) / 0.03
    )
    options = {"src_scale": 3.0, "post_ops": [(np.add, other), lambda y: np.maximum(y, -5)], "dst_scale": 0.03, **given}
    assert_close(kernels.layer_norm(x, **options).y, exact.astype(np.float32), 3e-6)
    integers = kernels.layer_norm(x, dtype=np.int8, **options).y
    assert (integers.dtype, integers.min(), integers.max()) == (np.int8, -128, 127)
    assert np.abs(integers - exact.clip(-128, 127)).max() <= 0.5001


def test_integers_round_to_even_and_never_wrap():
    x, statistics = np.float32([0.5, 1.5, -2.5, 3e9, -3e9, np.nan]), {"mean": np.float32(0), "var": np.float32(1)}
    result = kernels.layer_norm(x, epsilon=0, out=np.empty(6, np.int32), **statistics)
    assert result.y.tolist() == [0, 2, -2, 2**31 - 1, -(2**31), 0]


@pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
def test_zero_size(shape):
    x = np.empty(shape, np.float32)
    y, mean, var = kernels.layer_norm(x)
    dx, dgamma, dbeta = kernels.layer_norm_backward(x, x, mean=mean, var=var)
    assert y.shape == dx.shape == shape
    assert (mean.tolist(), var.tolist()) == ([0] * shape[0],) * 2
    assert (dgamma.tolist(), dbeta.tolist()) == ([0] * shape[1],) * 2


def check_gradients(forward, gradients, dy, point):
    """`forward(x, gamma, beta)` in float64, against each gradient along a random direction."""
    for position, gradient in enumerate(gradients):
        direction = normal(*point[position].shape, dtype=float, seed=9)

        def loss(value, position=position):
            return (dy * forward(*point[:position], value, *point[position + 1 :])).sum()

        assert (gradient * direction.reshape(gradient.shape)).sum() == pytest.approx(
            slope(loss, point[position], direction), rel=1e-5
        )


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
def test_batch_norm_gradients(shape, axis):
    axes, x = other_axes(shape, axis), normal(*shape, dtype=float) + 3
    dy, gamma = x * 0.5 + normal(*shape, dtype=float, seed=1), normal(shape[axis], dtype=float)
    gradients = kernels.batch_norm_backward(dy, x, mean=x.mean(axes), var=x.var(axes), gamma=gamma, axis=axis)
    spread = np.expand_dims(gamma, axes)
    check_gradients(lambda x, gamma, beta: textbook(x, axes, gamma, beta), gradients, dy, (x, spread, 0 * spread))


@pytest.mark.parametrize("shape", [(5,), (3, 4, 5), (300, 500)])
@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("rms", [False, True])
def test_layer_norm_gradients(shape, rms, constant):
    x, gamma = normal(*shape, dtype=float) + 3, normal(shape[-1], dtype=float, seed=2)
    dy = x * 0.5 + normal(*shape, dtype=float, seed=1)
    _, mean, var = kernels.layer_norm(x, rms=rms)
    gradients = kernels.layer_norm_backward(
        dy, x, mean=mean, var=var, gamma=gamma, rms=rms, constant_statistics=constant
    )
    fixed = {"mean": mean[..., None], "var": var[..., None]} if constant else {}
    check_gradients(
        lambda x, gamma, beta: textbook(x, -1, gamma, beta, rms, **fixed), gradients, dy, (x, gamma, 0 * gamma)
    )


def calls(shape):
    """Each kernel as a function of x, dy and out."""
    channel, row = parameters(shape[1], "mean", "var", "gamma"), {"gamma": normal(shape[-1])}
    running = parameters(shape[1], "running_mean", "running_var")
    rows = {"mean": normal(*shape[:-1]), "var": np.ones(shape[:-1], np.float32)}
    return {
        "fuse_conv": lambda x, dy, out: kernels.fuse_conv(x, axis=1, out=out, **channel),
        "batch_norm": lambda x, dy, out: [kernels.batch_norm(x, clip=(0, 1), out=out, **channel)],
        "batch_norm_train": lambda x, dy, out: kernels.batch_norm_train(x, out=out, **running),
        "batch_norm_backward": lambda x, dy, out: kernels.batch_norm_backward(dy, x, out=out, **channel),
        "layer_norm": lambda x, dy, out: kernels.layer_norm(x, out=out, **row),
        "layer_norm_backward": lambda x, dy, out: kernels.layer_norm_backward(dy, x, out=out, **rows, **row),
    }


@pytest.mark.parametrize("name", kernels.__all__)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_layout_and_aliasing_change_no_bit(name, dtype):
    shape = (5, 6, 70, 90)
    call, x, dy = calls(shape)[name], normal(*shape, dtype=dtype), normal(*shape, dtype=dtype, seed=1)
    expected = [array.tobytes() for array in call(x, dy, None)]
    first, second, apart = x.copy(), dy.copy(), strided(np.empty_like(x))
    for arguments in ((strided(x), strided(dy), apart), (first, dy, first), (x, second, second)):
        results = call(*arguments)
        assert results[0] is arguments[2]
        assert [array.tobytes() for array in results] == expected


@pytest.mark.parametrize("name", kernels.__all__)
@pytest.mark.parametrize("layout", [np.ascontiguousarray, strided])
def test_no_temporary_of_the_inputs_size(name, layout):
    shape = (16, 16, 128, 256)
    call, x = calls(shape)[name], layout(normal(*shape))
    tracemalloc.start()
    try:
        call(x, x, x)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 8
    finally:
        tracemalloc.stop()


X, STATISTICS = normal(2, 3), parameters(3, "mean", "var")


@pytest.mark.parametrize(
    ("argument", "call"),
    [
        ("x", lambda: kernels.batch_norm(X.astype(int), **STATISTICS)),
        ("axis", lambda: kernels.batch_norm(X, axis=2, **STATISTICS)),
        ("gamma", lambda: kernels.batch_norm(X, gamma=normal(2), **STATISTICS)),
        ("clip", lambda: kernels.batch_norm(X, clip=(1, 0), **STATISTICS)),
        ("clip", lambda: kernels.batch_norm(X, clip=6, **STATISTICS)),
        ("epsilon", lambda: kernels.batch_norm(X, epsilon=-1, **STATISTICS)),
        ("out", lambda: kernels.batch_norm(X, out=np.empty((2, 3)), **STATISTICS)),
        ("out", lambda: kernels.batch_norm(X, out=X[::-1], **STATISTICS)),
        ("bias", lambda: kernels.fuse_conv(X.T, normal(2), **STATISTICS)),
        ("dy", lambda: kernels.batch_norm_backward(X.T, X, **STATISTICS)),
        ("momentum", lambda: kernels.batch_norm_train(X, running_mean=X[0], running_var=X[0], momentum=2)),
        ("x", lambda: kernels.batch_norm_train(X[:0], running_mean=X[0], running_var=X[0])),
        ("mean", lambda: kernels.layer_norm(X, **STATISTICS)),
        ("mean", lambda: kernels.layer_norm(X, var=normal(2))),
        ("dtype", lambda: kernels.layer_norm(X, dtype=complex)),
        ("dst_scale", lambda: kernels.layer_norm(X, dst_scale=0)),
        ("post_ops", lambda: kernels.layer_norm(X, post_ops=[(np.add, normal(2))])),
    ],
)
def test_a_wrong_argument_is_named(argument, call):
    with pytest.raises(ValueError, match=rf"^{argument}\b"):
        call()
