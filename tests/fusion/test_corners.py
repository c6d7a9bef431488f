"""Valid models that are easy to break. Each is judged without bnfold's own verification."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import bnfold
from tests.helpers.blocks import define, repvgg
from tests.helpers.nets import BN, Net, assert_close, assert_well_formed, build, constants, feeds, fold, operators, run


def codes(model, **options):
    return [kept.code for kept in bnfold.fuse(model, verify=False, **options).kept]


@pytest.mark.parametrize("taker", ["fold", "merge", "activation"])
def test_a_name_that_a_subgraph_uses_is_not_taken_over(taker):
    n = Net()
    x = n.opaque()
    conv, small = n.padded_conv(x), n.conv(x)
    early = n.bn(conv) if taker == "activation" else conv
    inner = helper.make_graph(
        [helper.make_node("Neg", [x], ["taken"]), helper.make_node("Neg", ["taken"], ["o"])],
        "g",
        [],
        [onnx.ValueInfoProto(name="o")],
    )
    branch = n.If(n.input(dtype=bool), then_branch=inner, else_branch=inner)
    {"fold": lambda: n.bn(conv), "merge": lambda: n.Add(conv, small), "activation": lambda: n.Relu(early)}[taker]()
    n.nodes[-1].output[0] = "taken"
    model = n.model(n.Tanh("taken"), branch)
    fused = bnfold.fuse(model, merge_branches=True, target="onnxruntime", verify=False).model
    assert_well_formed(fused.graph)
    assert fused.graph.node[-2] == model.graph.node[-2] or taker == "activation"


def test_a_call_that_names_a_tensor_which_its_function_ignores():
    def make(n):
        define(n, "First", ["a", "unused"], [helper.make_node("Tanh", ["a"], ["y"])])
        raw = n.conv(x := n.opaque())
        return [n.bn(raw), n.First(x, raw, domain="local"), n.First(x, x, domain="local")]

    assert operators(fold(build(make, ir=10)).model) == {"Conv": 1, "First": 1, "Tanh": 3}


def test_a_functions_default_graph_is_renamed_with_its_body():
    def make(n):
        choice = helper.make_node("If", ["flag"], ["y"])
        for name in ("then_branch", "else_branch"):
            choice.attribute.add(name=name, ref_attr_name="body", type=onnx.AttributeProto.GRAPH)
        default = helper.make_graph([helper.make_node("Neg", ["t"], ["o"])], "g", [], [onnx.ValueInfoProto(name="o")])
        body = [helper.make_node(BN, list("xgbmv"), ["t"]), choice]
        define(n, "F", [*"xgbmv", "flag"], body, attribute_protos=[helper.make_attribute("body", default)])
        return n.F(n.conv(), *n.positive(4, 4), n.input(dtype=bool), domain="local")

    fused = bnfold.fuse(build(make, ir=10), verify=False).model
    assert_well_formed(fused.graph)
    assert operators(fused) == {"Conv": 1, "If": 1, "Neg": 2}


def test_only_the_functions_import_the_standard_opset():
    def make(n):
        define(
            n,
            "F",
            list("xwgbmv"),
            [helper.make_node("Conv", ["x", "w"], ["t"]), helper.make_node(BN, list("tgbmv"), ["y"])],
        )
        return n.F(n.input(2, 4, 4, 4), n.normal(4, 4, 1, 1), *n.positive(4, 4), domain="local")

    whole, model = build(make, ir=10), build(make, ir=10)
    del model.opset_import[0]
    fused = bnfold.fuse(model, verify=False).model
    assert (operators(fused), whole.opset_import[0] in fused.opset_import) == ({"Conv": 1}, True)
    assert_close(run(fused, feeds(whole))[0], run(whole, feeds(whole))[0], 1e-5)


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="needs opset 29")
@pytest.mark.parametrize("transposed", [0, 1])
def test_a_gemm_of_rank_three(transposed):
    def gemm(n, x):
        return n.Gemm(x, n.normal(4, 4), n.normal(4), transA=transposed)

    model = build(lambda n: [n.bn(gemm(n, n.opaque(4, 4, 4))), gemm(n, n.bn(n.opaque(4, 4, 4)))], opset=29, ir=10)
    result = bnfold.fuse(model, verify=False)
    assert [kept.code for kept in result.kept] == ["axis"] * (2 - transposed)
    for actual, expected in zip(
        *(ReferenceEvaluator(version).run(None, feeds(model)) for version in (result.model, model)), strict=True
    ):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize(("domain", "version"), [("", 30), ("ai.onnx.ml", 6)])
def test_an_opset_newer_than_the_rules_is_left_alone(domain, version):
    model = build(
        lambda n: [repvgg(n), n.decomposed(n.conv()), n.Mul(n.conv(), 2.0), n.Add(n.conv(x := n.opaque()), x)]
    )
    (model.opset_import.add(domain=domain) if domain else model.opset_import[0]).version = version
    result = bnfold.fuse(model, merge_branches=True, leftover="conv", layer_norm=True)
    assert (result.model, [kept.code for kept in result.kept]) == (model, ["new-opset"] * 4)


@pytest.mark.parametrize(("opset", "made"), [(21, {"Mul": 1, "Add": 1}), (22, {"Conv": 1})])
def test_conv_takes_bfloat16_from_opset_22(opset, made):
    model = build(lambda n: n.bn(n.input(2, 4, 4, 4)), dtype=ml_dtypes.bfloat16, opset=opset, ir=10)
    assert operators(bnfold.fuse(model, leftover="conv", verify=False).model) == made


def test_a_leftover_with_a_large_mean():
    assert codes(build(lambda n: n.bn(n.opaque(), mean=1e5)), leftover="mul-add") == ["cancellation"]
    half = build(lambda n: n.bn(n.Abs(n.Add(n.opaque(), 50.0)), mean=50), dtype=np.float16)
    assert operators(fold(half, 2e-2, leftover="mul-add").model)["Sub"] == 1


@pytest.mark.parametrize("pool", ["AveragePool", "MaxPool"])
@pytest.mark.parametrize(("length", "kept"), [(2, ["padding"]), (3, []), ("L", ["padding"])])
def test_a_window_that_may_hold_only_padding(pool, length, kept):
    def make(n):
        x = n.conv(n.input(1, 4, length), kernel=(1,))
        return n.bn(getattr(n, pool)(x, kernel_shape=[2], dilations=[3], pads=[1, 1]))

    model = build(make, opset=19)
    assert codes(model) == kept
    assert kept or fold(model).folded


@pytest.mark.parametrize(
    "then",
    [lambda n, y: n.Add(y, n.normal(4)), lambda n, y: n.bn(n.Add(y, n.opaque(2, 4)), gamma=1, var=1, epsilon=0.0)],
)
def test_no_tensor_grows(then):
    def make(n):
        narrow = n.Add(n.MatMul(n.input(2, 4), n.normal(4, 1)), n.normal(1))
        return [then(n, narrow), n.Shape(narrow)]

    assert not fold(build(make)).folded


def test_shapes_left_from_batch_one_are_not_believed():
    n = Net()
    model = n.model(
        n.bn(n.Reshape(n.Transpose(n.conv(n.input(1, 4, 5), kernel=(1,)), perm=[1, 0, 2]), [-1, 4, 5])), value_info=True
    )
    assert codes(model) == []
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    assert codes(model) == ["unknown-shape"]


def test_shapes_that_know_of_the_free_batch_are_believed():
    model = build(lambda n: n.Gemm(n.Flatten(n.bn(n.Mystery(n.input("N", 4), domain="vendor"))), n.normal(16, 4)))
    stated = helper.make_tensor_value_info(model.graph.node[0].output[0], TensorProto.FLOAT, ["N", 4, 2, 2])
    model.graph.value_info.append(stated)
    assert codes(model) == []


def test_a_rank_seen_in_one_branch_says_nothing_outside():
    n = Net()
    x, (yes, no) = n.Mystery(n.input(4), domain="vendor"), (n.branch(), n.branch())
    choice = n.If(
        n.input(dtype=bool), then_branch=yes.graph(yes.Gemm(x, yes.normal(4, 4))), else_branch=no.graph(no.Neg(x))
    )
    assert len(codes(n.model(choice, n.MatMul(n.bn(x), n.normal(4, 4))))) == 1


def test_rms_normalization_gives_its_scales_type():
    def make(n):
        y = n.RMSNormalization(n.input(4, 4), n.positive(4).astype(np.float16))
        return n.BatchNormalization(y, *n.positive(4, 4).astype(np.float16))

    fused = bnfold.fuse(build(make, opset=23, ir=10), leftover="mul-add", verify=False).model
    assert (operators(fused)[BN], {values.dtype for values in constants(fused).values()}) == (0, {np.dtype(np.float16)})


def test_an_overridable_input_that_only_a_cast_like_reads():
    n = Net()
    like = n.const(np.float32(0))
    model = n.model(n.bn(n.conv(), gamma=n.CastLike(np.ones(4), like)))
    model.graph.input.append(helper.make_tensor_value_info(like, TensorProto.FLOAT, []))
    result = bnfold.fuse(model)
    assert (len(result.folded), result.model.graph.input, like in constants(result.model)) == (
        1,
        model.graph.input,
        True,
    )


def test_sharding_specs_follow_and_annotations_go():
    model = build(lambda n: n.Relu(n.bn(n.conv())), ir=11)
    conv, norm, relu = model.graph.node
    specs = conv.device_configurations.add(configuration_id="two").sharding_spec
    for name in (*conv.input[:2], conv.output[0]):
        specs.add(tensor_name=name)
    for name in (conv.output[0], conv.input[1], relu.output[0]):
        note = model.graph.quantization_annotation.add(tensor_name=name)
        note.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value=norm.input[1])
    graph = bnfold.fuse(model, verify=False).model.graph
    assert_well_formed(graph)
    followed = [spec.tensor_name for spec in graph.node[0].device_configurations[0].sharding_spec]
    assert followed == [*graph.node[0].input[:2], norm.output[0]]
    assert [note.tensor_name for note in graph.quantization_annotation] == [relu.output[0]]


@pytest.mark.parametrize(("named", "code"), [("weights", "not-constant"), ("raw", "graph-output")])
def test_what_a_gradient_names_stays(named, code):
    n = Net()
    x, weights = n.input(2, 4, 4, 4), n.const(n.normal(4, 4, 1, 1))
    y = n.bn(raw := n.Conv(x, weights))
    xs = [weights if named == "weights" else raw]
    slope = n.Gradient(n.input(4), xs=xs, zs=[x], y=y, domain="ai.onnx.preview.training")
    assert codes(n.model(y, slope)) == [code]


@pytest.mark.parametrize(
    "gamma",
    [
        lambda n: n.Concat(n.Slice(n.positive(3), [-9], [-9], [0], [-1]), n.positive(3), axis=0),
        lambda n: n.Slice(n.positive(4), [9], [-9], [0], [-1]),
        lambda n: n.Slice(n.positive(8), [-9], [9], [0], [2]),
        lambda n: n.Max(n.positive(4), n.positive(4), n.positive(4)),
        lambda n: n.Sum(n.Min(n.positive(4)), n.positive(4), n.ReduceMean(n.positive(4, 4), axes=[0], keepdims=0)),
        lambda n: n.Add(n.ReduceL2(n.normal(4, 4), axes=[1], keepdims=0), n.ReduceSum(n.positive(3))),
    ],
)
def test_computed_constants(gamma):
    assert not fold(build(lambda n: n.bn(n.conv(), gamma=gamma(n)))).kept


@pytest.mark.skipif(not hasattr(TensorProto, "INT2"), reason="needs int2")
def test_external_int2_data_without_a_length(tmp_path):
    model = build(lambda n: n.bn(n.conv()))
    tensor = model.graph.initializer.add(name="packed", data_type=TensorProto.INT2, dims=[9], data_location=1)
    tensor.external_data.add(key="location", value="data")
    (tmp_path / "data").write_bytes(b"abc and more")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    fused = onnx.load(bnfold.fuse(tmp_path / "model.onnx", verify=False).output)
    assert [tensor.raw_data for tensor in fused.graph.initializer if tensor.name == "packed"] == [b"abc"]


def test_spatial_zero_with_one_value_for_each_channel():
    model, meant = (build(lambda n, s=spatial: n.bn(n.conv(), spatial=s), opset=8) for spatial in (0, 1))
    result = bnfold.fuse(model)
    assert result.verification.changes[0].passed
    assert_close(run(result.model, feeds(meant))[0], run(meant, feeds(meant))[0], 1e-5)


def test_a_new_bias_has_the_type_that_the_weights_are_dequantized_to():
    def make(n):
        integers = n.rng.integers(-100, 100, (4, 4, 1, 1)).astype(np.int8)
        weights = n.DequantizeLinear(integers, n.positive(4).astype(np.float16), axis=0, output_dtype=1)
        return n.Add(n.Conv(n.input(2, 4, 4, 4), weights), n.normal(4, 1, 1))

    result = bnfold.fuse(model := build(make, opset=23, ir=10), verify=False)
    bias = constants(result.model)[result.model.graph.node[-1].input[2]]
    assert bias.dtype == np.float32
    np.testing.assert_array_equal(bias, [*constants(model).values()][-1].ravel())
    onnx.checker.check_model(result.model, full_check=True)
