"""Where a scale passes and where it must stop. onnxruntime judges the values, and float64 arithmetic the gain."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import bnfold
from tests.helpers.blocks import UNEVEN, clip, reader, uneven
from tests.helpers.nets import SAMPLES, Net, assert_close, assert_equivalent, build, constants, feeds, operators, run
from tests.helpers.pairs import copied, fused, input_of


def equalized(model, tolerance=2e-5, **options):
    result = bnfold.fuse(model, verify=False, **{"equalize": True} | options)
    assert_equivalent(model, result.model, tolerance)
    return result


def dense(n, shape=(4, 4), axis=-1):
    return (n.normal(*shape) * np.expand_dims(UNEVEN, tuple(range(1, -axis)))).astype(n.dtype)


def by_rank(rank):
    kernel = (3,) * rank
    return lambda n: n.conv(n.Relu(uneven(n, kernel=kernel, pads=[1] * 2 * rank)), kernel=kernel)


def channels_last(n):
    x = n.Transpose(n.Relu(n.Add(n.Transpose(uneven(n), perm=[0, 2, 3, 1]), n.normal(4))), perm=[0, 3, 1, 2])
    return reader(n, x)


def shared_weights(n):
    weights = n.const(dense(n, (4, 4, 1, 1), -4))
    return n.Conv(n.Relu(n.Conv(n.Relu(n.Conv(n.input(2, 4, 4, 4), weights)), weights)), weights)


def in_constant_nodes(n):
    def constant(values):
        return n.Constant(value=numpy_helper.from_array(values))

    x = n.Relu(n.Conv(n.input(2, 4, 4, 4), constant(dense(n, (4, 4, 1, 1), -4)), constant(n.normal(4))))
    return n.Conv(x, constant(n.normal(4, 4, 1, 1)))


def gated(n):
    x = n.Relu(uneven(n))
    return reader(n, n.Mul(n.Sigmoid(reader(n, n.GlobalAveragePool(x))), x))


# The model, and how many layers take a scale.
PASSES = {
    **{f"Conv of rank {rank}": (by_rank(rank), 2) for rank in (1, 2, 3)},
    "groups": (lambda n: n.conv(n.Relu(uneven(n, n.Relu(uneven(n, group=2)), group=4)), group=2), 3),
    "ConvTranspose": (
        lambda n: n.ConvTranspose(
            n.Relu(n.ConvTranspose(n.Relu(uneven(n)), n.normal(4, 2, 2, 2), group=2, strides=[2, 2])),
            n.normal(4, 3, 1, 1),
        ),
        3,
    ),
    "Gemm": (
        lambda n: n.Gemm(
            n.Relu(n.Gemm(n.input(3, 4), dense(n, axis=-2), n.normal(1), transB=1, alpha=0.5, beta=2.0)), n.normal(4, 5)
        ),
        2,
    ),
    "MatMul and Add": (
        lambda n: n.MatMul(n.Relu(n.Add(n.MatMul(n.input(2, 3, 4), dense(n)), n.normal(4))), n.normal(4, 5)),
        2,
    ),
    "MatMul from the left": (
        lambda n: n.MatMul(n.normal(5, 4), n.Relu(n.MatMul(dense(n, axis=-2), n.input(2, 4, 3)))),
        2,
    ),
    "channels last": (channels_last, 2),
    "shared weights": (shared_weights, 3),
    "Constant nodes": (in_constant_nodes, 2),
    "LeakyRelu and a pool": (lambda n: reader(n, n.MaxPool(n.LeakyRelu(uneven(n)), kernel_shape=[2, 2])), 2),
    "PRelu and Resize": (lambda n: reader(n, n.Resize(n.PRelu(uneven(n), n.normal(4, 1, 1)), "", [1.0, 1, 2, 2])), 2),
    "a sum": (lambda n: reader(n, n.Add(x := n.Relu(uneven(n)), uneven(n, x))), 3),
    "Concat": (lambda n: n.conv(n.Relu(n.Concat(uneven(n), n.opaque(), axis=1)), (8, 4)), 2),
    "Flatten": (lambda n: n.Gemm(n.Flatten(n.Relu(uneven(n))), n.normal(64, 3)), 2),
    "the data side of a gate": (gated, 3),
    "a normalization that stays": (lambda n: n.padded_conv(n.Relu(n.bn(n.opaque(), gamma=UNEVEN))), 2),
    "a Relu6 that can't reach 6": (
        lambda n: reader(n, clip(n, n.bn(n.conv(clip(n, n.opaque())), gamma=UNEVEN / 50))),
        2,
    ),
}


def in_a_subgraph(n):
    x, branch = n.Relu(uneven(n)), n.branch()
    body = branch.graph(branch.Identity(x))
    return reader(n, x), n.If(n.input(dtype=np.bool_), then_branch=body, else_branch=body)


def quantized(n):
    x = n.Relu(uneven(n))
    return reader(n, n.DequantizeLinear(n.QuantizeLinear(x, 0.1, np.uint8(0)), 0.1, np.uint8(0)))


PINNED = {
    "Sigmoid": lambda n: reader(n, n.Sigmoid(uneven(n))),
    "a Relu6 that may reach 6": lambda n: reader(n, clip(n, uneven(n))),
    "a Clip with a floor": lambda n: reader(n, n.Clip(uneven(n), -1.0, 1e30)),
    "HardSwish": lambda n: reader(n, n.HardSwish(uneven(n))),
    "a graph output": lambda n: (x := n.Relu(uneven(n)), reader(n, x)),
    "a sum with an input": lambda n: reader(n, n.Add(n.Relu(uneven(n)), n.input(2, 4, 4, 4))),
    "a scalar term": lambda n: reader(n, n.Relu(n.Add(n.Relu(uneven(n)), 3.0))),
    "a square": lambda n: reader(n, n.Mul(x := n.Relu(uneven(n)), x)),
    "padding with a value": lambda n: reader(n, n.Pad(n.Relu(uneven(n)), [0, 0, 1, 1] * 2, 1.0)),
    "a mean over the channels": lambda n: n.conv(n.ReduceMean(n.Relu(uneven(n)), axes=[1]), (1, 4)),
    "a MatMul along another axis": lambda n: n.MatMul(n.Relu(uneven(n)), n.normal(4, 4)),
    "weights that are an input": lambda n: n.Conv(n.Relu(uneven(n)), n.input(4, 4, 1, 1)),
    "a reader in a subgraph": in_a_subgraph,
    "a quantized activation": quantized,
    "quantized weights": lambda n: n.Conv(n.Relu(uneven(n)), n.DequantizeLinear(np.ones((4, 4, 1, 1), np.int8), 0.1)),
}


@pytest.mark.parametrize("case", PASSES)
def test_a_scale_passes(case):
    make, layers = PASSES[case]
    result = equalized(model := build(make))
    assert (result.equalization.layers, result.equalization.nodes_added) == (layers, 0)
    computing = [operators(version) - operators(build(in_constant_nodes)) for version in (fused(model), result.model)]
    assert computing[0] == computing[1]
    assert result.after.nodes <= bnfold.fuse(model, dry_run=True).after.nodes


@pytest.mark.parametrize("case", PINNED)
def test_a_scale_stops(case):
    result = equalized(model := build(PINNED[case]))
    assert result.model == fused(model)
    assert result.equalization.layers == 0
    assert result.warnings == ("nothing was equalized: no scale can pass from one float layer to another",)


@pytest.mark.parametrize("excluded", ["conv4_node", "relu*", "conv12_node"])
def test_what_is_excluded_is_pinned(excluded):
    model = build(lambda n: reader(n, n.Relu(uneven(n))))
    result = equalized(model, exclude=excluded)
    before, after = ({node.name: node for node in version.graph.node} for version in (model, result.model))
    (name,) = (name for name in before if name.startswith(excluded.rstrip("*")))
    assert after[name] == before[name]


def test_an_opset_without_rules_is_left_alone():
    result = bnfold.fuse(build(lambda n: reader(n, n.Relu(n.conv())), opset=40), equalize=True, verify=False)
    assert "nothing was equalized: its opset is newer" in result.warnings[0]


def test_a_rule_that_gives_up_halfway_pins_its_input():
    """Nothing tells the type of what follows a FusedConv."""

    def model(n):
        x = n.FusedConv(n.input(2, 4, 4, 4), n.normal(4, 4, 1, 1), activation="Relu", domain="com.microsoft")
        return n.Add(n.input(2, 4, 4, 4), n.ReduceMean(n.Conv(x, dense(n, (4, 4, 1, 1), -4)), [2]))

    equalized(build(model, opset=18))


def snr_in_int8(model):
    """With each Conv's weights rounded to one scale."""
    rounded, values = copied(model), feeds(model)
    weights = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    for tensor in (stored for stored in rounded.graph.initializer if stored.name in weights):
        array = numpy_helper.to_array(tensor).astype(np.float64)
        step = np.abs(array).max() / 127
        tensor.CopyFrom(numpy_helper.from_array((np.rint(array / step) * step).astype(np.float32), tensor.name))
    exact, rough = (run(version, values)[0].astype(np.float64) for version in (model, rounded))
    return 10 * np.log10(np.square(exact).sum() / np.square(rough - exact).sum())


@pytest.mark.parametrize("already_folded", [False, True])
def test_int8_gains(already_folded):
    model = build(lambda n: reader(n, n.Relu(uneven(n, kernel=(3, 3), channels=(8, 4)))))
    plain = fused(model)
    result = equalized(plain if already_folded else model)
    assert snr_in_int8(result.model) > max(snr_in_int8(plain) + 15, 35)
    assert result.ranges[0].equalized.largest / result.ranges[0].equalized.smallest < 10


def hard_swish(n, x):
    return n.Div(n.Mul(x, clip(n, n.Add(x, 3.0))), 6.0)


@pytest.mark.parametrize(
    ("activation", "added"),
    [
        (clip, "Min"),
        (hard_swish, "Div"),
        (lambda n, x: n.HardSwish(x), "Div"),
        (lambda n, x: n.Mul(x, n.HardSigmoid(x)), "Div"),
    ],
    ids=["Relu6", "spelled out", "HardSwish", "HardSigmoid"],
)
def test_activations_are_crossed_at_a_price(activation, added):
    model = build(lambda n: reader(n, activation(n, uneven(n, kernel=(3, 3), channels=(8, 4)))))
    result = equalized(model, equalize=False, equalize_activations=True)
    assert operators(result.model) - operators(fused(model)) == {added: result.equalization.nodes_added}
    assert snr_in_int8(result.model) > snr_in_int8(fused(model, equalize=True)) + 15
    loud = {name: 100 * values for name, values in feeds(model).items()}
    assert_close(run(result.model, loud)[0], run(model, loud)[0], 1e-5)


def test_a_node_is_added_only_where_it_pays():
    def model(n):
        even = clip(n, n.bn(n.Conv(n.input(2, 4, 4, 4), np.sign(n.normal(4, 4, 1, 1))), gamma=1, beta=0, mean=0, var=4))
        return reader(
            n, clip(n, n.bn(n.Conv(even, np.sign(n.normal(4, 4, 1, 1))), gamma=UNEVEN, beta=0, mean=0, var=2))
        )

    result = equalized(build(model), equalize_activations=True)
    assert [node.op_type for node in result.model.graph.node] == ["Conv", "Clip", "Conv", "Clip", "Min", "Conv"]


def test_a_relu6_is_crossed_by_no_channel_that_can_reach_6():
    """Channel 0 can, on the worst input alone; the others can't."""
    weights = np.array([[0.26] * 4, [0.2] * 4, [0.01] * 4, [0.002] * 4], np.float32).reshape(4, 4, 1, 1)
    model = build(lambda n: reader(n, clip(n, n.Conv(clip(n, n.input(1, 4, 2, 2)), weights))))
    result = equalized(model)
    after = constants(result.model)[input_of(result.model, "Conv")]
    assert np.array_equal(after[0], weights[0]) and (after[2:] > 2 * weights[2:]).all()
    worst = {model.graph.input[0].name: np.full((1, 4, 2, 2), 9, np.float32)}
    assert_close(run(result.model, worst)[0], run(model, worst)[0], 1e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_weights_are_not_rounded_again(dtype):
    model = build(
        lambda n: reader(n, n.Relu(n.Conv(n.input(2, 4, 4, 4), dense(n, (4, 4, 1, 1), -4)))),
        dtype=dtype,
        opset=22,
        ir=10,
    )
    result = bnfold.fuse(model, equalize=True)
    for nth in (0, 1):
        before, after = (
            constants(version)[input_of(version, "Conv", nth=nth)].astype(float) for version in (model, result.model)
        )
        assert np.array_equal(np.frexp(before)[0], np.frexp(after)[0]) and not np.array_equal(before, after)


@pytest.mark.parametrize(
    ("dtype", "rows"),
    [
        (np.float32, [1e30, 1, 1e-30, 0]),
        (np.float32, [3e37, 1e-3, 1e-39, 1e-44]),
        (np.float16, [3e3, 1, 1e-4, 0]),
        (np.float16, [1, 2e-4, 1e-6, 1e-7]),
        (np.float64, [1e200, 1, 1e-200, 0]),
    ],
)
@pytest.mark.parametrize("bias", [0, 1, 1e4])
def test_extreme_and_dead_channels_stay_within_their_type(dtype, rows, bias):
    def layers(n):
        first = (n.positive(4, 4) * np.array(rows)).astype(dtype)
        return n.Gemm(n.Relu(n.Gemm(n.input(8, 4), first, np.full(4, bias, dtype))), n.positive(4, 4) / dtype(4))

    model = build(layers, dtype=dtype)
    result = bnfold.fuse(model, equalize=True)
    smallest = np.finfo(dtype).smallest_normal
    for position, nth in ((1, 0), (2, 0), (1, 1)):
        before, after = (
            constants(version)[input_of(version, "Gemm", position, nth)] for version in (model, result.model)
        )
        assert np.isfinite(after).all() and np.array_equal(after == 0, before == 0)
        assert (after.max(0) >= np.minimum(before.max(0), smallest)).all()
    assert_equivalent(model, result.model, 3e-3 if dtype == np.float16 else 1e-5)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_the_samples_verify_the_same_way_each_time_and_once_more(path):
    model = onnx.load(path)
    first = bnfold.fuse(model, equalize_activations=True)
    assert first.verification.ok and first.equalization.layers
    assert fused(model, equalize_activations=True) == first.model
    second = bnfold.fuse(first.model, equalize_activations=True)
    assert bnfold.verify(model, second.model).ok


def test_external_data_gives_the_same_weights(save):
    model = build(
        lambda n: n.conv(n.Relu(n.bn(n.conv(channels=(64, 300)), 300, gamma=np.geomspace(1, 0.01, 300))), (300, 64))
    )
    result = bnfold.fuse(save(model, external=True), equalize=True)
    stored = onnx.load(result.output, load_external_data=False)
    assert result.output.stat().st_size < 5000 and any(tensor.external_data for tensor in stored.graph.initializer)
    expected = constants(fused(model, equalize=True))
    assert all(np.array_equal(values, expected[name]) for name, values in constants(onnx.load(result.output)).items())


def test_a_function_that_is_rescaled_is_inlined():
    n, inner = Net(), Net(prefix="f/")
    body = inner.Relu(inner.Conv("x", "w"))
    n.functions.append(
        helper.make_function("local", "Block", ["x", "w"], [body], inner.nodes, [helper.make_opsetid("", 17)])
    )
    x = n.Block(n.input(2, 4, 4, 4), dense(n, (4, 4, 1, 1), -4), domain="local")
    result = bnfold.fuse(model := n.model(reader(n, x)), equalize=True)
    assert result.equalization.layers == 2
    assert_equivalent(model, result.model)


def test_the_command_reports_it_and_the_warning_names_it(command, save):
    path = save(build(lambda n: reader(n, clip(n, uneven(n)))))
    assert "add --equalize" in command("fuse", path).err
    ran = command("fuse", path, "--equalize-activations")
    assert "Equalized   2 layers, with 1 node added" in ran.out and not ran.err
    assert command("inspect", path, "--equalize-activations", "--json").json["equalization"] == {
        "layers": 2,
        "nodes_added": 1,
        "activations_not_crossed": 0,
    }
    assert command("inspect", path, "--json").json["equalization"] is None


def test_a_channel_that_is_always_negative_does_not_grow_without_end():
    """A quantizer holds a bias in 32 bits, at the product of two small scales."""
    model = build(lambda n: n.conv(n.Relu(n.bn(n.conv(), gamma=[1, 1, 1, 1e-5], beta=[0, 0, 0, -1]))))
    result = equalized(model)
    bias = np.abs(constants(result.model)[input_of(result.model, "Conv", 2)])
    assert bias[3] < 100 * result.ranges[0].equalized.largest


@pytest.mark.parametrize("options", [{"ir": 3, "opset": 8}, {"opset": 10}], ids=str)
def test_old_models_keep_their_form(options):
    """Their Clip has attributes, and under IR 3 each new constant is an input too."""
    model = build(lambda n: reader(n, n.Clip(uneven(n), min=0.0, max=6.0)), **options)
    assert equalized(model, equalize_activations=True).equalization.nodes_added == 1


def test_opset_7_has_no_min_that_broadcasts():
    model = build(lambda n: reader(n, n.Clip(uneven(n), min=0.0, max=6.0)), ir=3, opset=7)
    assert equalized(model, equalize_activations=True).equalization.nodes_added == 0


def test_no_scale_crosses_a_relu6_that_will_be_merged():
    model = build(PASSES["a Relu6 that can't reach 6"][0])
    assert equalized(model, equalize_activations=True, target="onnxruntime").equalization.layers == 0


def with_integer_weights(n):
    integers = n.rng.integers(-127, 128, (64, 64, 1, 1)).astype(np.int8)
    weights = n.Mul(n.Cast(integers, to=onnx.TensorProto.FLOAT), n.positive(64, 1, 1, 1) ** 8 / 127)
    return n.Conv(n.input(1, 64, 4, 4), weights)


def test_weights_that_are_stored_as_integers_stay_so():
    model = build(lambda n: n.conv(n.Relu(with_integer_weights(n)), channels=(64, 4)))
    result = bnfold.fuse(model, equalize=True)
    assert result.equalization.layers == 0 and result.after.bytes == result.before.bytes


def test_a_fold_that_makes_the_file_grow_says_so():
    def shared(n):
        x, weights = n.input(1, 64, 4, 4), n.const(n.normal(64, 64, 1, 1))
        return [n.bn(n.Conv(x, weights), 64) for _ in range(2)]

    result = bnfold.fuse(build(shared))
    assert result.folded and any("the model grows" in warning for warning in result.warnings)
