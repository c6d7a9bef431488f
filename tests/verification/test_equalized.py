"""Verification of rescaled tensors: a correct model passes layer by layer, and a fault is located."""

import numpy as np
import onnx
import pytest

import bnfold
from bnfold.verification.factor_fitting import best_factors
from tests.helpers.blocks import UNEVEN, clip, reader, uneven
from tests.helpers.nets import ROOT, build, constants
from tests.helpers.pairs import fused, in_float16, input_of, renamed, scaled, verified


@pytest.fixture(scope="module", params=["resnet", "mobilenet", "unnamed", "float16"])
def pair(request):
    model = onnx.load(ROOT / "sample_models" / f"{'mobilenet' if request.param == 'mobilenet' else 'resnet'}.onnx")
    if request.param == "unnamed":
        for node in model.graph.node:
            node.ClearField("name")
    model = in_float16(model) if request.param == "float16" else model
    return model, fused(model, equalize_activations=True)


def test_every_layer_is_a_change_of_its_own(pair):
    result = verified(*pair, own_output=True)
    convs = {node.name or node.output[0] for node in pair[1].graph.node if node.op_type == "Conv"}
    assert result.ok and not result.warnings
    assert convs <= {change.node for change in result.changes}


@pytest.mark.parametrize("nth", [0, 4, -1])
@pytest.mark.parametrize("fault", ["a weight", "a row", "a column", "a bias"])
def test_a_fault_is_located(pair, fault, nth):
    original, right = pair
    layer = [node for node in right.graph.node if node.op_type == "Conv"][nth]
    weights, bias = (np.abs(constants(right)[name].astype(float)) for name in layer.input[1:])
    channel = int((bias / weights.max((1, 2, 3))).argmax())
    strongest = np.unravel_index(weights[channel].argmax(), weights.shape[1:])
    name, index = {
        "a weight": (layer.input[1], (channel, *strongest)),
        "a row": (layer.input[1], channel),
        "a column": (layer.input[1], (slice(None), strongest[0])),
        "a bias": (layer.input[2], channel),
    }[fault]
    factor = 1.2 if constants(right)[name].dtype == np.float16 else 1.002
    first = verified(original, scaled(right, name, index, factor)).first_difference
    assert first.node == (layer.name or layer.output[0])
    assert fault == "a column" or first.channel == channel


def small(activation=lambda n, x: n.Relu(x), **options):
    model = build(lambda n: reader(n, activation(n, uneven(n))))
    return model, fused(model, equalize=True, **options)


@pytest.mark.parametrize(("factor", "culprit"), [(1.01, -1), (-1, 0), (0, 0)])
def test_a_whole_channel_at_a_wrong_scale_is_a_mismatch(factor, culprit):
    """A positive scale is a fault only together with the layer that fails to undo it."""
    model, wrong = small()
    for position in (1, 2):
        wrong = scaled(wrong, input_of(wrong, "Conv", position), 2, factor)
    result = verified(model, wrong)
    assert result.first_difference.node == wrong.graph.node[culprit].name
    assert ("the layer before it" in result.message) == (factor > 0)


def test_a_wrong_ceiling_is_located():
    model, right = small(clip, equalize_activations=True)
    result = verified(model, scaled(right, input_of(right, "Min"), (0, 3), 0.99))
    assert (result.first_difference.op_type, result.first_difference.channel) == ("Min", 3)


def test_the_name_excuses_no_scale_across_a_relu6():
    model, relu = small()
    for version in (model, relu):
        (node,) = (node for node in version.graph.node if node.op_type == "Relu")
        node.op_type = "Clip"
        node.input.extend(["", "six"])
        version.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(6), "six"))
    assert verified(model, relu).first_difference.op_type == "Clip"


def test_the_name_excuses_no_scale_on_an_output():
    model = build(lambda n: n.conv(bias=False))
    wrong = scaled(model, input_of(model, "Conv"), 0, 2)
    name = model.graph.output[0].name
    wrong = renamed(wrong, {name: f"{name}_equalized"})
    wrong.graph.node.add(op_type="Identity", input=[f"{name}_equalized"], output=[name])
    assert verified(model, wrong).status == "mismatch"


@pytest.mark.parametrize("gamma", [0, 1e-36])
def test_a_dead_channel_has_no_factor_and_needs_none(gamma):
    def make(n):
        x = n.Relu(n.bn(n.conv(), gamma=[4, 1, 0.1, gamma], beta=[1, 0, 0, 0]))
        return n.conv(n.Relu(n.conv(x, group=4, bias=False)), group=4, bias=False)

    model = build(make)
    assert verified(model, fused(model, equalize=True), own_output=True).ok


def test_a_channel_that_a_relu6_never_lets_through():
    def make(n):
        x = clip(n, n.bn(n.conv(clip(n, n.opaque())), gamma=[4, 1, 0.1, 0.01], beta=[0, 0, 0, -1]))
        return n.conv(x, group=4, bias=False)

    model = build(make)
    assert verified(model, fused(model, equalize=True), own_output=True).ok


@pytest.mark.parametrize("beta", [0.5, 1e-7, 0])
@pytest.mark.parametrize("gamma", [1e-7, 1e-5, 1e-4])
def test_float16_weights_that_round_to_nothing(gamma, beta):
    def make(n):
        x = n.bn(n.conv(channels=(64, 4)), gamma=[4, 1, 0.1, gamma], beta=[1, 0, 0, beta], var=[1, 1, 1, 6e4])
        return reader(n, n.Relu(x))

    model = build(make, dtype=np.float16)
    result = verified(model, fused(model, equalize=True), own_output=True)
    assert result.ok and any(change.layer.endswith("_equalized") for change in result.changes)


def test_a_tensor_that_a_subgraph_reads_is_not_paired():
    """Nothing would scale it on its way into the branch, so the fault would go unseen there."""

    def make(n, suffix="", factor=1.0):
        n.Mul(n.input(2, 4), factor)
        n.nodes[-1].output[0], branch = f"t{suffix}", n.branch()
        body = branch.graph(branch.Relu(f"t{suffix}"))
        return n.If(n.input(dtype=np.bool_), then_branch=body, else_branch=body)

    assert verified(build(make), build(lambda n: make(n, "_equalized"))).ok
    assert verified(build(make), build(lambda n: make(n, "_equalized", 2.0))).status == "mismatch"


def test_one_factor_for_all_channels_belongs_to_no_axis():
    """The axis that is tried first may be the height, which has another size next time."""
    values = np.random.default_rng(0).standard_normal((1, 2, 5, 7, 3))
    assert best_factors(values, 4 * values, [1, 3], set()).values.tolist() == 4
    assert best_factors(values, [4, 1, 2] * values, [1, 3], set()).values.tolist() == [[[[4, 1, 2]]]]


def test_a_fold_that_makes_a_layer_read_a_later_name():
    """The first Conv takes the last normalization's name, so the second reads what the original makes after it."""

    def make(n):
        x = uneven(n)
        return reader(n, n.Relu(uneven(n, x))), reader(n, n.Relu(n.bn(x)))

    model = build(make)
    result = bnfold.fuse(model, equalize=True)
    assert result.verification.ok and "compensated" in [folded.kind for folded in result.folded]


def test_a_channel_that_is_only_what_two_terms_leave_of_a_bias():
    def make(n):
        weights = n.normal(4, 4, 1, 1) * np.float32([1, 1, 1, 0]).reshape(4, 1, 1, 1)
        x = n.Conv(n.input(2, 4, 4, 4), weights, np.full(4, 0.7, np.float32))
        x = n.bn(x, gamma=UNEVEN * 1.1, beta=[0, 0, 0, -0.0050801], mean=0.3, var=3)
        return reader(n, n.Mul(x, n.Sigmoid(n.conv())))

    model = build(make)
    assert verified(model, fused(model, equalize=True), own_output=True).ok


def test_a_sum_of_a_dead_channel_and_a_bias():
    def make(n):
        x = clip(n, n.bn(n.conv(clip(n, n.opaque())), gamma=UNEVEN / 50, beta=[0, 0, -1, -1]))
        return reader(n, n.Add(x, n.padded_conv(x, group=4)))

    model = build(make)
    assert verified(model, fused(model, equalize=True), own_output=True).ok
