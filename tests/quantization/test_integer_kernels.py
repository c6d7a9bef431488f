"""Every layer that is quantized gets an integer kernel, and the int8 share says what the runtime did."""

import json
import subprocess
import sys
from importlib.util import find_spec

import onnx
import pytest
from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed

from bnfold.quantization import writer
from bnfold.quantization.method.compensation import fit_layers
from bnfold.quantization.method.factors import places_for_factors
from bnfold.quantization.method.range_search import narrow_ranges
from tests.helpers.int8 import normal
from tests.helpers.nets import Net, build
from tests.helpers.quantizing import float_layers, in_int8

needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO is not installed")
# Every axis but the first has this size, so any two tensors of one rank can be added.
SIDE = 8


def dense(n, x):
    return n.MatMul(x, n.normal(SIDE, SIDE, scale=SIDE**-0.5))


def random_layer(n, x, rank):
    choices = [
        lambda: dense(n, x),
        lambda: n.Add(dense(n, x), n.normal(SIDE)),
        lambda: n.Add(n.normal(SIDE), n.Identity(dense(n, x))),
        lambda: n.Add(dense(n, x), x),
    ]
    if rank == 2:
        choices += [
            lambda: n.Gemm(x, n.normal(SIDE, SIDE), n.normal(SIDE), transB=1, alpha=0.3),
            lambda: n.Sum(n.Gemm(x, n.normal(SIDE, SIDE, scale=0.3)), x),
        ]
    if rank == 3:
        choices += [lambda: n.conv(x, (SIDE, SIDE), (3,), pads=[1, 1])] * 2
    if rank == 4:
        choices += [
            lambda: n.conv(x, (SIDE, SIDE), bias=False),
            lambda: n.padded_conv(x, channels=(SIDE, SIDE)),
            lambda: n.padded_conv(x, channels=(SIDE, SIDE), group=SIDE),
            lambda: n.padded_conv(x, channels=(SIDE, SIDE), group=2),
        ] * 2
    return choices[n.rng.integers(len(choices))]()


def random_operator(n, x, other, rank):
    choices = [
        lambda: x,
        lambda: n.Relu(x),
        lambda: n.Clip(x, 0.0, 6.0),
        lambda: n.Clip(x, -1.0, 1.0),
        lambda: n.LeakyRelu(x),
        lambda: n.Tanh(x),
        lambda: n.Mul(x, n.Sigmoid(x)),
        lambda: n.HardSwish(x),
        lambda: n.Add(x, other),
        lambda: n.Mul(x, n.Sigmoid(other)),
        lambda: n.Mul(x, 0.5),
        lambda: n.Dropout(x),
        lambda: n.LayerNormalization(x, n.positive(SIDE), n.normal(SIDE)),
        lambda: n.Transpose(x, perm=[0, *range(2, rank), 1]),
        lambda: n.Reshape(x, [-1, *[SIDE] * (rank - 1)]),
        lambda: n.Slice(n.Concat(x, other, axis=1), [4], [4 + SIDE], [1]),
    ]
    if rank == 4:
        choices.append(lambda: n.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4))
    return choices[n.rng.integers(len(choices))]()


def random_network(seed):
    """A model with a fixed or a dynamic batch, and its samples."""
    n, rank = Net(seed=seed), 2 + seed % 3
    tensors = [n.input(*["batch" if seed % 2 else 1] + [SIDE] * (rank - 1))]
    for _ in range(5):
        tensors.append(random_layer(n, tensors[-1], rank))
        tensors.append(random_operator(n, tensors[-1], tensors[n.rng.integers(len(tensors))], rank))
    return n.model(tensors[-1]), normal(16, *[SIDE] * (rank - 1), seed=seed)


def with_a_fixed_batch(model):
    fixed = onnx.ModelProto.FromString(model.SerializeToString())
    make_dim_param_fixed(fixed.graph, "batch", 3)
    return fixed


def float_layers_in_openvino(paths):
    code = """
import json, sys
sys.modules["openvino_telemetry"] = None
import openvino
for path in sys.argv[1:]:
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    nodes = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
    kernels = [[node[key].astype(str) for key in ("layerType", "runtimePrecision")] for node in nodes]
    layers = "Convolution", "Deconvolution", "FullyConnected", "MatMul"
    print(json.dumps([op for op, precision in kernels if op in layers and precision not in ("i8", "u8")]))
"""
    done = subprocess.run([sys.executable, "-c", code, *paths], check=True, capture_output=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


def quickly_in_int8(seed, **options):
    """Half of the graphs skip the steps that a goal may not need."""
    skipped = [places_for_factors, fit_layers] * (seed % 4 < 2)
    return in_int8(*random_network(seed), without=[narrow_ranges, *skipped], **options)


@pytest.mark.parametrize("seed", range(24))
def test_onnxruntime_gives_every_layer_of_a_random_graph_an_integer_kernel(seed):
    made = quickly_in_int8(seed)
    assert (float_layers(made.model), float_layers(with_a_fixed_batch(made.model))) == ([], [])
    assert (made.result.int8_share, made.result.float_nodes) == (1, ())
    assert made.snr_on(random_network(seed)[1][:1]) > 15


@needs_openvino
def test_openvino_gives_every_layer_of_a_random_graph_an_integer_kernel(tmp_path):
    paths = [tmp_path / f"{seed}.onnx" for seed in range(12)]
    for seed, path in enumerate(paths):
        made = quickly_in_int8(seed, target="openvino")
        assert (made.result.int8_share, made.result.float_nodes) == (1, ()), seed
        onnx.save(made.model, path)
    assert float_layers_in_openvino(paths) == [[]] * len(paths)


@needs_openvino
@pytest.mark.parametrize(("activation", "group"), [("Relu", 1), ("Tanh", 1), ("Relu", 2)])
def test_openvino_gives_a_transposed_conv_an_integer_kernel_unless_it_has_groups(activation, group, tmp_path):
    def make(n):
        x = getattr(n, activation)(n.conv(n.input("batch", *[SIDE] * 3), (SIDE, SIDE)))
        return n.ConvTranspose(x, n.normal(SIDE, SIDE // group, 2, 2), n.normal(SIDE), strides=[2, 2], group=group)

    made = in_int8(build(make), normal(16, *[SIDE] * 3), target="openvino")
    onnx.save(made.model, path := tmp_path / "int8.onnx")
    assert float_layers_in_openvino([path]) == [["Deconvolution"] * (group > 1)]
    assert (made.result.int8_share == 1, len(made.rounded)) == ((True, 2) if group == 1 else (False, 1))
    assert made.result.comparison.worst_snr_db > 25


def test_a_layer_that_loses_its_kernel_leaves_the_share_and_is_named(monkeypatch):
    def two_layers(n):
        first = n.Add(n.MatMul(n.input("batch", 8), n.normal(8, 24), name='a "quoted"\nname'), n.normal(24))
        return n.MatMul(n.Tanh(first), n.normal(24, 24))

    monkeypatch.setattr(writer, "with_kernels_kept", lambda _, nodes, *__: nodes)
    made = in_int8(build(two_layers), normal(32, 8))
    assert len(float_layers(made.model)) == 1 and made.result.int8_share == 0.75
    (node,) = made.result.float_nodes
    assert (node.node, node.reason) == (
        'a "quoted"\nname',
        "onnxruntime runs it in a float kernel, though it is quantized",
    )


@pytest.mark.parametrize(
    ("make", "sums"),
    [
        (lambda n, y: n.Add(y, n.normal(SIDE)), [2]),
        (lambda n, y: n.Add(n.Cast(n.Dropout(y), to=1), n.normal(SIDE)), [2]),
        (lambda n, y: n.Tanh(n.Relu(y)), [1]),
        (lambda n, y: dense(n, n.Clip(y, -1.0, 1.0)), [1]),
        (lambda n, y: n.Mul(dense(n, y), y), [1]),
        (lambda n, y: (dense(n, y), y), [1]),
        (lambda n, y: n.Add(n.Tanh(y), n.normal(SIDE)), []),
        (lambda n, y: dense(n, n.Relu(y)), []),
        (lambda n, y: n.Mul(y, n.Sigmoid(y)), []),
    ],
)
def test_a_sum_is_written_only_where_the_kernel_would_be_lost(make, sums):
    model = build(lambda n: make(n, dense(n, n.input("batch", SIDE))))
    made = in_int8(model, normal(32, SIDE), without=[places_for_factors])
    assert [len(node.input) for node in made.nodes("Sum")] == sums and float_layers(made.model) == []
    assert made.snr_on(normal(8, SIDE, seed=1)) > 25
    assert not in_int8(model, normal(32, SIDE), without=[places_for_factors], target="tensorrt").nodes("Sum")
