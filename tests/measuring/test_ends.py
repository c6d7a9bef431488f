"""Outputs that a selection or a plugin makes, outputs without classes, and outputs that are left out."""

import numpy as np
import onnx
import pytest
from onnx import helper

import bnfold
from tests.helpers.int8 import features, normal, quantized, snr
from tests.helpers.nets import build, run
from tests.helpers.pairs import anonymous, in_float16, input_of, scaled

X, PICTURES = normal(64, 16), normal(64, 3, 8, 8)


def scores(n, classes=10):
    return n.MatMul(n.Relu(n.MatMul(n.input("batch", 16), n.normal(16, 32))), n.normal(32, classes), name="head")


def values_at(model, node="head"):
    (name,) = next(found.output for found in model.graph.node if found.name == node)
    return np.float64(run(model, {"x1": X}, [name])[0])


def row_centred(values):
    return values - values.mean(1, keepdims=True)


RANKINGS = {
    "class numbers": lambda n, x: n.Add(n.ArgMax(x, axis=1, keepdims=0), 1000),
    "class names": lambda n, x: n.Gather(np.array(list("abcdefghij"), object), n.ArgMax(x, axis=1, keepdims=0)),
    "the best three": lambda n, x: n.TopK(x, [3], outputs=2)[1],
    "one-hot rows": lambda n, x: n.Hardmax(x),
}
THRESHOLDS = {
    "flags": lambda n, x: n.Greater(x, 5.0),
    "a float mask": lambda n, x: n.Cast(n.Greater(x, 5.0), to=1),
    "whole numbers": lambda n, x: n.Cast(x, to=7),
    "rows over a threshold": lambda n, x: n.GatherND(x, n.Transpose(n.NonZero(n.Greater(x, 5.0)))),
}


@pytest.mark.parametrize("end", RANKINGS | THRESHOLDS)
def test_a_selection_is_measured_at_what_it_reads(end):
    model = build(lambda n: (RANKINGS | THRESHOLDS)[end](n, scores(n)))
    other = scaled(model, input_of(model, "MatMul", nth=1), np.s_[:4], 1.1)
    expected, actual = (row_centred(values) if end in RANKINGS else values for values in map(values_at, (model, other)))
    (output,) = bnfold.compare(model, other, inputs=X, min_snr=0).outputs
    assert (output.snr_db, output.measured_at) == (pytest.approx(snr(expected, actual), abs=0.01), "matmul6")
    old, new = (run(version, {"x1": X})[0] for version in (model, other))
    if end == "the best three":  # their order doesn't count
        assert output.agreement == np.mean([np.isin(*rows) for rows in zip(old, new, strict=True)])
    elif old.dtype.kind != "f":
        assert output.agreement == np.mean(old == new)


@pytest.mark.parametrize(
    "convert",
    [anonymous, in_float16, lambda model: quantized(model, X), lambda model: quantized(model, X, quant_format=0)],
    ids=["other names", "float16", "QDQ", "operator form"],
)
def test_another_tools_version_is_measured_before_its_selection(convert):
    model = build(lambda n: RANKINGS["class numbers"](n, scores(n)))
    result = bnfold.compare(model, convert(model), inputs=X, min_snr=20)
    assert result.ok, result.message
    assert result.outputs[0].agreement > 0.9


def test_sensitivity_ranks_the_tensors_before_a_selection():
    model = build(lambda n: n.ArgMax(scores(n), axis=1))
    result = bnfold.compare(model, quantized(model, X), inputs=X, sensitivity=True)
    assert result.float_trials[0].snr_db == pytest.approx(result.outputs[0].snr_db, abs=0.1)


@pytest.mark.parametrize(
    "make",
    [
        lambda n, changed: n.Gather(np.roll(np.arange(10), changed), n.ArgMax(scores(n), axis=1, keepdims=0)),
        lambda n, changed: n.Greater(scores(n), 5.0 + 3 * changed),
        lambda n, changed: n.Mul(n.TopK(scores(n), [3], outputs=2)[0], 1.0 + changed),
    ],
    ids=["other labels", "another threshold", "a factor after the selection"],
)
def test_equal_tensors_before_a_selection_excuse_no_change_after_it(make):
    model, other = (build(lambda n, changed=changed: make(n, changed)) for changed in (0, 1))
    assert bnfold.compare(model, model, inputs=X, min_snr=100).ok
    assert bnfold.compare(model, other, inputs=X, min_snr=20).status == "gate-failed"


@pytest.mark.parametrize(
    "make",
    [
        lambda n, x: n.Exp(n.Where(n.Greater(x, 0.0), n.Mul(x, 0.1), x)),
        lambda n, x: n.MatMul(n.TopK(x, [3], outputs=2)[0], n.normal(3, 4)),
    ],
    ids=["an activation spelled with Where", "a selection before a layer"],
)
def test_other_outputs_are_measured_themselves(make):
    model = build(lambda n: make(n, scores(n)))
    other = scaled(model, input_of(model, "MatMul", nth=1), 0, 1.1)
    assert bnfold.compare(model, other, inputs=X).outputs[0].measured_at is None


def test_what_all_scores_share_hides_no_wrong_class():
    def make(n):
        weights = n.normal(16, 1) + n.normal(16, 40, scale=0.004)
        return n.ArgMax(n.MatMul(n.input("batch", 16), weights), axis=1, keepdims=0)

    model, fresh = build(make), {"x1": normal(1000, 16, seed=1)}
    with pytest.raises(bnfold.RejectedError, match="can't be met"):
        bnfold.quantize(model, inputs=X, fallback="none")
    made = bnfold.quantize(model, inputs=X, min_snr="none").model
    assert np.mean(run(model, fresh)[0] == run(made, fresh)[0]) < 0.8


def with_a_map(n):
    return n.ZipMap(n.Softmax(n.Mul(scores(n, 3), 0.1)), domain="ai.onnx.ml", classlabels_int64s=[0, 1, 2])


@pytest.mark.parametrize("make", [with_a_map, lambda n: n.ArgMax(scores(n), axis=1)])
def test_quantize_keeps_a_selection_in_the_file(make):
    result = bnfold.quantize(model := build(make), inputs=normal(256, 16))
    assert result.model.graph.output == model.graph.output and result.int8_share == 1
    assert result.comparison.outputs[0].agreement > 0.9
    assert len(run(result.model, {"x1": X})[0]) == 64


def with_a_plugin(n):
    heads = [n.conv(x := features(n), channels=(8, 4)), n.Sigmoid(n.conv(x, channels=(8, 2)))]
    found = n.Peaks(*heads, n.normal(3, 2), domain="vendor", limit=5)
    return [n.Unsqueeze(found, axes=[0]) if n.opset < 13 else n.Unsqueeze(found, [0]), n.GlobalAveragePool(heads[0])]


@pytest.mark.parametrize(("opset", "dtype"), [(17, np.float32), (11, np.float32), (17, np.float16)])
def test_quantize_measures_what_a_plugin_reads_and_keeps_the_plugin(opset, dtype):
    model = build(with_a_plugin, opset=opset, dtype=dtype)
    model.graph.output[0].type.CopyFrom(
        helper.make_tensor_type_proto(model.graph.input[0].type.tensor_type.elem_type, [1, "found"])
    )
    result = bnfold.quantize(model, inputs=PICTURES.astype(dtype), min_snr=10)
    made = result.model
    onnx.checker.check_model(made, full_check=True)
    assert made.graph.output == model.graph.output and result.int8_share == 1 and result.latency
    (before,), (after,) = ([node for node in version.graph.node if node.domain] for version in (model, made))
    assert (after.attribute, after.input[:2]) == (before.attribute, before.input[:2])
    assert {output.tensor for output in result.comparison.outputs} == {*before.input[:2], model.graph.output[1].name}
    assert bnfold.compare(model, made, inputs=PICTURES.astype(dtype), min_snr=10).ok
    assert "no kernel for the Peaks" in " ".join(result.comparison.assumed)
    types = {value.name: value.type for value in onnx.shape_inference.infer_shapes(made).graph.value_info}
    assert types[after.input[0]].tensor_type.elem_type == model.graph.input[0].type.tensor_type.elem_type


@pytest.mark.parametrize("changed", ["attribute", "constant"])
def test_a_changed_plugin_passes_no_gate(changed):
    model, other = build(with_a_plugin), build(with_a_plugin)
    assert bnfold.compare(model, other, inputs=PICTURES, min_snr=100).ok
    plugin = next(node for node in other.graph.node if node.domain)
    if changed == "attribute":
        plugin.attribute[0].i = 6
    else:
        other = scaled(other, plugin.input[2], 0, 2)
    result = bnfold.compare(model, other, inputs=PICTURES, min_snr=100)
    assert result.status == "unverified" and "Peaks" in result.message


def test_an_operator_with_no_kernel_before_a_layer_is_named():
    model = build(lambda n: n.MatMul(n.Magic(scores(n), domain="vendor"), n.normal(10, 4)))
    with pytest.raises(bnfold.RejectedError, match=r"the Magic `magic7_node` has no kernel.*--custom-ops"):
        bnfold.quantize(model, inputs=X)


def test_an_output_that_is_always_empty_is_named_and_does_no_harm():
    model = build(lambda n: [scores(n), n.Identity(np.zeros((0, 6), np.float32))])
    result, empty = bnfold.quantize(model, inputs=X), model.graph.output[1].name
    assert f"`{empty}` is empty" in result.warnings[0] and len(result.comparison.outputs) == 1
    with pytest.raises(bnfold.InputError, match=f"`{empty}` is empty"):
        bnfold.quantize(model, inputs=X, ignore_output="matmul*")
    assert bnfold.compare(model, model, inputs=X, ignore_output="matmul*", min_snr=1).status == "unverified"


def with_a_noisy_output(n):
    return [x := scores(n), n.Sin(n.Mul(x, 100.0))]


def test_an_ignored_output_has_no_figure_and_stays_in_the_file(command, save):
    np.save("x.npy", X)
    words = "quantize", save(model := build(with_a_noisy_output)), "--inputs=x.npy", "--fallback=none", "--json"
    assert command(*words).code == 1
    ran = command(*words, "--ignore-output", "sin*")
    assert (ran.code, ran.json["schema"], len(ran.json["comparison"]["outputs"])) == (0, 2, 1)
    assert onnx.load("model.int8.onnx").graph.output == model.graph.output
    comparing = "compare", "model.onnx", "model.int8.onnx", "--inputs=x.npy", "--min-snr=20"
    assert [command(*comparing, *flags).code for flags in ([], ["--ignore-output=sin*"])] == [1, 0]


@pytest.mark.parametrize(
    ("glob", "said"), [("logits", "matches no output; .* `matmul6`"), ("*", "matches every output")]
)
def test_a_pattern_must_match_some_outputs_and_not_all(glob, said):
    with pytest.raises(bnfold.InputError, match=said):
        bnfold.compare(model := build(with_a_noisy_output), model, inputs=X, ignore_output=glob)


def test_an_output_of_nan_can_be_left_out():
    model = build(lambda n: [x := scores(n), n.Sqrt(n.Sub(-1.0, n.Abs(x)))])
    name = model.graph.output[1].name
    assert bnfold.compare(model, model, inputs=X, min_snr=20).message.endswith(f"--ignore-output {name}")
    assert bnfold.quantize(model, inputs=X, ignore_output=name).ok


@pytest.mark.parametrize(
    ("make", "name", "by_itself", "with_a_goal"),
    [
        (lambda n: n.Add(scores(n), n.normal(10)), "y", True, True),
        (lambda n: n.Softmax(scores(n)), "y", True, True),
        (lambda n: n.Relu(scores(n)), "y", False, True),
        (lambda n: n.Relu(scores(n)), "logits", True, True),
        (scores, "text_embeds", False, False),
        (lambda n: n.LpNormalization(scores(n)), "y", False, False),
        (lambda n: n.Div(x := scores(n), n.ReduceL2(x, axes=[1])), "y", False, False),
        (lambda n: n.LayerNormalization(scores(n), n.positive(10)), "y", False, False),
    ],
)
def test_an_embedding_has_no_top_class(make, name, by_itself, with_a_goal):
    model = build(make)
    model.graph.node[-1].output[0] = model.graph.output[0].name = name
    assert (bnfold.compare(model, model, inputs=X).outputs[0].agreement == 1) == by_itself
    if with_a_goal:
        assert bnfold.compare(model, model, inputs=X, min_agreement=1).ok
    else:
        with pytest.raises(bnfold.InputError, match="no output holds class scores"):
            bnfold.compare(model, model, inputs=X, min_agreement=1)
