"""Verification must locate every planted fault, and pass every correct fold."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16

import bnfold
from tests.helpers.blocks import inside_if, inside_loop, inside_scan, with_functions
from tests.helpers.faults import FAULTS, planted
from tests.helpers.nets import ROOT, SAMPLES, Net, build, constants, feeds
from tests.helpers.pairs import anonymous, fused, with_old_names


def with_fault(model, graph=None, op_type="Conv"):
    """The first layer's channel 1, made 1% larger."""
    graph = graph or model.graph
    layer = next(node for node in graph.node if node.op_type == op_type)
    tensor = next(tensor for tensor in graph.initializer if tensor.name == layer.input[1])
    weights = numpy_helper.to_array(tensor).copy()
    weights[1] *= 1.01
    tensor.CopyFrom(numpy_helper.from_array(weights, tensor.name))
    return layer.name


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_locates_each_fault_in_each_sample(path, fault):
    cases = [case for last in (False, True) if (case := planted(onnx.load(path), fault, last))]
    assert (
        cases
        or (fault == "clip bound" and path.stem != "mobilenet")
        or (fault, path.stem) == ("wrong epsilon", "keras")
    )
    for wrong, node, channels in cases:
        result = bnfold.verify(path, wrong)
        assert (result.status, result.first_difference.node) == ("mismatch", node)
        assert channels is None or result.first_difference.channel in channels
        assert node in result.message


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
@pytest.mark.parametrize("form", ["float32", "onnxruntime", "float16", "float16 inside"])
def test_passes_correct_folds(path, form):
    model = onnx.load(path)
    if "float16" in form:
        model = convert_float_to_float16(model, keep_io_types="inside" in form)
    result = bnfold.verify(model, fused(model, target="onnxruntime" if form == "onnxruntime" else "onnx"), runs=2)
    assert result.ok
    assert result.changes
    assert not any(comparison.note for comparison in (*result.changes, *result.outputs))


def detections(n, y):
    scores = n.Reshape(n.Sigmoid(y), [1, 1, -1])
    return n.NonMaxSuppression(n.Reshape(n.Tile(y, [4, 1, 1, 1]), [1, -1, 4]), scores, [20], [0.5], [0.5])


DOWNSTREAM = {
    "saturated softmax": lambda n, y: n.Softmax(n.Mul(n.Relu(y), 1e6), axis=1),
    "saturated sigmoid": lambda n, y: n.Sigmoid(n.Add(n.Abs(y), 100.0)),
    "argmax": lambda n, y: n.ArgMax(y, axis=1),
    "ties in top-k": lambda n, y: n.TopK(n.Flatten(n.Sub(n.Add(n.Neg(y), 1.0), n.Neg(y))), [5], outputs=2)[1],
    "suppression": detections,
    "quantizer": lambda n, y: n.DequantizeLinear(n.QuantizeLinear(n.Mul(n.Abs(y), 1e7), 1.0, np.uint8(0)), 1.0),
    "rounding": lambda n, y: n.Mod(n.Floor(n.Mul(n.Abs(y), 1e7)), 2.0, fmod=1),
    "random": lambda n, y: n.Add(y, n.RandomNormalLike(y)),
    "nan": lambda n, y: n.Log(y),
    "near zero": lambda n, y: n.Mul(n.Abs(y), 1e-30),
    "cancelling to zero": lambda n, y: n.Sub(n.Sqrt(n.Exp(n.Add(y, y))), n.Exp(y)),
    "millions": lambda n, y: n.Mul(n.Abs(y), 1e7),
    "sequence": lambda n, y: n.SplitToSequence(y),
    "terabytes": lambda n, y: n.Add(y, n.ReduceSum(n.ConstantOfShape([10**5, 10**5]))),
    "custom operator": lambda n, y: n.Mystery(y, domain="vendor"),
}


@pytest.mark.parametrize("name", DOWNSTREAM)
def test_what_follows_neither_hides_a_fault_nor_raises_an_alarm(name):
    model = build(lambda n: DOWNSTREAM[name](n, n.bn(n.padded_conv())))
    result = fused(model)
    assert bnfold.verify(model, result).ok
    node = with_fault(result)
    found = bnfold.verify(model, result).first_difference
    assert (found.node, found.channel) == (node, 1)


UPSTREAM = {
    "custom operator": lambda n, x: n.Relu(n.Mystery(x, domain="vendor")),
    "nan": lambda n, x: n.Sqrt(n.Sub(n.Neg(n.Abs(x)), 1.0)),
    "infinity": lambda n, x: n.Exp(n.Mul(x, 100.0)),
    "almost zero": lambda n, x: n.Mul(x, 1e-12),
    "failing operator": lambda n, x: n.Add(x, n.Gather(n.input(2), n.Mul(n.input(dtype=np.int64), 9))),
}


@pytest.mark.parametrize("name", UPSTREAM)
@pytest.mark.parametrize("compensated", [False, True])
def test_a_region_without_usable_values_gets_seeded_ones(name, compensated):
    def make(n):
        raw = n.conv(UPSTREAM[name](n, n.input(2, 4, 4, 4)))
        return [n.Tanh(n.bn(raw)), *([n.conv(raw)] if compensated else [])]

    model = build(make)
    result = fused(model)
    assert bnfold.verify(model, result).ok
    node = with_fault(result)
    assert bnfold.verify(model, result).first_difference.node == node


@pytest.mark.parametrize(
    ("make", "attribute"),
    [(inside_if, "then_branch"), (inside_if, "else_branch"), (inside_loop, "body"), (inside_scan, "body")],
)
def test_locates_a_fault_in_any_subgraph(make, attribute):
    model = build(make)
    result = fused(model)
    node = with_fault(
        result, next(setting.g for setting in result.graph.node[-1].attribute if setting.name == attribute)
    )
    assert bnfold.verify(model, result).first_difference.node == node


def test_branch_outputs_are_paired_by_position():
    model = build(inside_if)
    other = fused(model)
    for branch in other.graph.node[-1].attribute:
        branch.g.node[-1].output[0] = branch.g.output[0].name = f"renamed {branch.name}"
    assert bnfold.verify(model, other).ok
    node = with_fault(other, other.graph.node[-1].attribute[0].g)
    assert bnfold.verify(model, other).first_difference.node == node


def test_catches_a_fault_in_a_function():
    model = build(with_functions, ir=10)
    changed = onnx.ModelProto.FromString(model.SerializeToString())
    changed.functions[1].node[0].op_type = "Sigmoid"
    assert bnfold.verify(model, fused(model)).ok
    assert bnfold.verify(model, changed).first_difference.op_type == "Sigmoid"
    node = with_fault(result := fused(model)) or result.graph.node[0].output[0]
    assert bnfold.verify(model, result).first_difference.node == node


def test_a_clip_bound_that_the_inputs_never_reach():
    model = build(lambda n: n.Clip(n.bn(n.conv(), gamma=0.2, beta=0), 0.0, 6.0))
    result = fused(model, target="onnxruntime")
    result.graph.node[0].attribute[-1].floats[1] = 7
    assert bnfold.verify(model, result).status == "mismatch"


def test_the_originals_own_rounding_is_no_mismatch():
    def make(n):
        return n.bn(n.Conv(n.input(2, 4, 64, 64), n.normal(4, 4, 1, 1), np.full(4, 3e4, np.float32)), mean=3e4)

    model = build(make)
    assert "rounding in the original" in bnfold.fuse(model).verification.changes[0].note
    assert bnfold.verify(model, fused(model), tolerance=1e-4).status == "mismatch"


def test_small_errors_that_add_up_fail_at_the_output():
    def chain(n, factor):
        y = n.input(4, 4)
        for _ in range(600):
            y = n.Mul(y, factor)
        return y

    result = bnfold.verify(*(build(lambda n, factor=factor: chain(n, factor)) for factor in (1.0, 1.000004)))
    assert {change.passed for change in result.changes} == {True}
    assert (result.status, result.first_difference) == ("mismatch", result.outputs[0])


@pytest.mark.parametrize("naming", ["nothing in common", "each Conv keeps its name"])
def test_models_from_other_tools(naming):
    model = onnx.load(ROOT / "sample_models/resnet.onnx")
    other = anonymous(fused(model)) if naming == "nothing in common" else with_old_names(model, fused(model))
    assert bnfold.verify(model, other).ok
    node = with_fault(other)
    result = bnfold.verify(model, other)
    assert result.status == "mismatch"
    assert result.first_difference.node == node


def test_no_evidence_is_no_pass():
    model = build(lambda n: n.Mystery(n.input(4), n.normal(4), domain="vendor", name="odd"))
    other = build(lambda n: n.Mystery(n.input(4), n.positive(4), domain="vendor", name="odd"))
    result = bnfold.verify(model, other)
    assert (result.status, bool(result), [change.node for change in result.unchecked]) == ("unverified", False, ["odd"])
    assert all(cure in result.message for cure in ("`odd`", "--inputs", "--shape"))
    assert "--no-verify" not in result.message


def test_nothing_finite_is_no_pass():
    models = [build(lambda n, c=c: n.Add(n.input(4, 4), [np.nan, np.nan, np.nan, c])) for c in (np.nan, -np.nan)]
    assert bnfold.verify(*models).status == "unverified"


@pytest.mark.parametrize("damage", ["dangling input", "wrong type", "wrong shape"])
def test_a_fused_model_that_does_not_run_differs(damage):
    model = build(lambda n: n.Relu(n.bn(n.conv())))
    broken = fused(model)
    bias = broken.graph.initializer[-1]
    if damage == "dangling input":
        bias.name = "elsewhere"
    else:
        values = constants(broken)[bias.name]
        bias.CopyFrom(
            numpy_helper.from_array(values.astype(float) if damage == "wrong type" else values[None, :3], bias.name)
        )
    result = bnfold.verify(model, broken)
    assert (result.status, "fewer biases" in result.message) == ("mismatch", damage == "wrong shape")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda graph: setattr(graph.output[0], "name", "other"), "the output `other` is new"),
        (
            lambda graph: setattr(graph.input[0].type.tensor_type, "elem_type", TensorProto.FLOAT16),
            "is float16[N, 4, 4, 4]",
        ),
        (
            lambda graph: setattr(graph.input[0].type.tensor_type.shape.dim[0], "dim_value", 1),
            "was float32[N, 4, 4, 4]",
        ),
    ],
)
def test_a_changed_interface_is_a_mismatch(change, said):
    model = build(lambda n: n.bn(n.conv(n.input("N", 4, 4, 4))))
    other = fused(model)
    change(other.graph)
    result = bnfold.verify(model, other)
    assert result.status == "mismatch"
    assert said in result.message


def test_changed_metadata_is_a_warning():
    model = build(lambda n: n.bn(n.conv()))
    other = fused(model)
    helper.set_model_props(other, {"labels": "cat"})
    result = bnfold.verify(model, other)
    assert (result.ok, result.warnings) == (True, ("the metadata differs: `labels`",))


def u_net(n):
    x = n.input("?", -1, "?", None)
    down = n.MaxPool(n.bn(n.conv(x)), kernel_shape=[7, 7], strides=[7, 7])
    return n.Add(n.Resize(down, "", [1.0, 1, 7, 7]), x)


def language(n):
    ids, mask = n.input("batch", "tokens", dtype=np.int64), n.input("batch", "tokens", dtype=bool)
    embedded = n.Where(n.Unsqueeze(mask, [2]), n.Gather(n.normal(3, 4), ids), 0.0)
    return n.bn(n.conv(n.Transpose(embedded, perm=[0, 2, 1]), kernel=(3,)))


@pytest.mark.parametrize(
    ("make", "shape", "expected"),
    [
        (u_net, None, [(1, 4, 224, 224)]),
        (u_net, {"x1": (2, 4, 7, 14)}, [(2, 4, 7, 14)]),
        (language, None, [(1, 64)] * 2),
        (language, {"tokens": 5}, [(1, 5)] * 2),
        (language, {"x1": (3, 9)}, [(3, 9)] * 2),
        (lambda n: n.bn(n.conv(n.Cast(n.input(1, 4, 4, 4, dtype=np.uint8), to=1))), None, [(1, 4, 4, 4)]),
    ],
)
def test_inputs_work_without_help(make, shape, expected):
    result = bnfold.fuse(build(make), shape=shape).verification
    assert (list(result.input_shapes.values()), len(result.outputs), result.warnings) == (expected, 1, ())


def test_a_shape_that_the_model_rejects_is_not_papered_over():
    with pytest.raises(bnfold.RejectedError, match="does not run on the given inputs"):
        bnfold.fuse(build(u_net), shape={"x1": (1, 4, 9, 9)})


@pytest.mark.parametrize("form", ["npz", "npy", "folder", "parent folder"])
def test_real_inputs(form, tmp_path):
    model = build(lambda n: n.bn(n.conv(n.input("N", 4, "H", "W"))))
    path = tmp_path / f"data.{form}"
    if form == "npz":
        np.savez(path, **feeds(model))
    elif form == "npy":
        np.save(path, np.asfortranarray(feeds(model)["x1"]).astype(">f4"))
    else:
        (folder := tmp_path / "test_data_set_0").mkdir()
        onnx.save_tensor(numpy_helper.from_array(feeds(model)["x1"]), folder / "input_0.pb")
        path = folder if form == "folder" else tmp_path
    assert bnfold.fuse(model, inputs=path).verification.input_shapes == {"x1": (8, 4, 8, 8)}


@pytest.mark.parametrize(
    ("arrays", "said"),
    [
        (
            dict.fromkeys(["image", "depth"], np.zeros((2, 4, 4, 4), np.float32)),
            r"holds `image`, `depth`, but the model takes `x1` float32\[2, 4, 4, 4\]",
        ),
        ({"x1": np.zeros((2, 4, 4), np.float32)}, r"is float32\[2, 4, 4\], but"),
        ({"x1": np.array([Net], object)}, "pickled"),
    ],
)
def test_wrong_inputs_are_refused(arrays, said, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    model = build(lambda n: n.bn(n.conv()))
    with pytest.raises(bnfold.InputError, match=said):
        bnfold.verify(model, model, inputs=tmp_path / "data.npz")


def test_the_seed_decides_the_result():
    model = build(lambda n: n.bn(n.padded_conv()))
    results = [bnfold.verify(model, fused(model), seed=seed) for seed in (1, 1, 2)]
    assert results[0] == results[1] != results[2]
