"""The four rules of verification, each on pairs that it must pass and pairs that it must fail."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import bnfold
from tests.helpers.nets import build, feeds, run
from tests.helpers.pairs import (
    anonymous,
    copied,
    fused,
    in_float16,
    input_of,
    renamed,
    scaled,
    verified,
    with_old_names,
)


def both(make, **options):
    """The two models that `make(net, is_other)` builds. They share their random weights and their names."""
    return [build(lambda n, is_other=is_other: make(n, is_other), **options) for is_other in (False, True)]


def with_output(model, name):
    model = renamed(model, {model.graph.output[0].name: name})
    model.graph.output[0].name = name
    return model


# Rule 1: a pass needs evidence, and a mismatch a witness.


def test_a_file_that_onnxruntime_refuses_is_a_mismatch():
    model = build(lambda n: n.Tanh(n.bn(n.conv())))
    other = fused(model)
    other.graph.value_info.append(helper.make_tensor_value_info(other.graph.node[0].output[0], TensorProto.INT64, None))
    result = verified(model, other)
    assert (result.status, all(change.passed for change in result.changes)) == ("mismatch", True)
    assert "refuses the second model" in result.message


def test_two_files_that_onnxruntime_refuses_are_compared_in_parts():
    model = build(lambda n: n.Tanh(n.bn(n.conv())))
    model.graph.value_info.append(helper.make_tensor_value_info(model.graph.node[1].output[0], TensorProto.INT64, None))
    result = verified(model, fused(model))
    assert (result.ok, "loads neither" in result.warnings[0]) == (True, True)


@pytest.mark.parametrize(("opset", "status"), [(22, "ok"), (17, "mismatch")])
def test_a_missing_kernel_is_no_excuse_for_an_invalid_model(opset, status):
    def make(n, is_other):
        x, scale = n.input(2, 4, 4, 4), n.positive(4, 1, 1, 1)
        return n.Conv(x, scale, group=4) if is_other else n.Mul(x, scale.reshape(4, 1, 1))

    models = [with_output(version, "y") for version in both(make, dtype=ml_dtypes.bfloat16, opset=opset, ir=10)]
    models[1].graph.output[0].CopyFrom(models[0].graph.output[0])
    assert verified(*models).status == status


def test_an_unknown_operator_in_the_second_model_is_no_verdict():
    model, other = both(lambda n, other: n.Relu(n.input(4), domain="vendor" * other))
    result = verified(model, other)
    assert (result.status, "--custom-ops" in result.message) == ("unverified", True)


def test_an_import_that_a_tool_added_is_no_change():
    other = build(lambda n: n.Mystery(n.input(4), domain="vendor"))
    model = copied(other)
    del model.opset_import[1]
    assert verified(model, other).ok


def test_agreement_on_mere_rounding_is_no_evidence():
    def make(n, is_other):
        x, large = n.Sin(n.input(64, 8)), np.full(8, 2.0**23, np.float32)
        return n.Abs(n.Sub(n.Add(x, large), large) if is_other else x)

    model, other = (with_output(version, "y") for version in both(make))
    assert verified(model, anonymous(other)).status == "unverified"


def test_amplified_rounding_is_a_warning():
    def make(n):
        y, weights = n.bn(n.Gemm(n.input(2, 32), n.normal(32, 32)), 32), n.const(n.normal(32, 32))
        for _ in range(40):
            y = n.MatMul(n.Tanh(y), weights)
        return y

    result = verified(model := build(make), fused(model))
    assert (result.ok, result.outputs[0].error > 0.01) == (True, True)
    assert "amplifies rounding" in result.warnings[0] and "--inputs" in result.warnings[0]


def test_an_overflow_in_float16_is_a_mismatch():
    model = build(lambda n: n.Softmax(n.Transpose(n.Transpose(n.Mul(n.Mul(n.input(4, 4), 1000.0), 1000.0)))))
    assert np.isnan(run(other := in_float16(model), feeds(model))[0]).any()
    assert verified(model, other).status == "mismatch"


# Rule 2: each channel is judged against its own rounding.


@pytest.mark.parametrize(
    ("dtype", "fault"), [(np.float64, 5e-14), (np.float32, 2e-5), (np.float16, 5e-3), (ml_dtypes.bfloat16, 4e-2)]
)
def test_a_small_fault_in_a_small_channel(dtype, fault):
    """Each fault is some five allowances or fewer: with any constant ten times as loose, it would pass."""
    gamma = np.array([1, 1, 2**-7, 1] * 4)
    model = build(lambda n: n.bn(n.Gemm(n.input(64, 32), n.normal(32, 16)), 16, gamma=gamma), dtype=dtype)
    right = fused(model)
    assert verified(model, right).ok
    found = verified(model, scaled(right, input_of(right, "Gemm"), (..., 2), 1 + fault)).first_difference
    assert (found.op_type, found.channel, found.error < found.tolerance) == ("Gemm", 2, True)
    assert found.allowance < found.channel_error < 2 * fault


def test_weights_far_below_their_bias():
    model = build(lambda n: n.bn(n.padded_conv(), gamma=[1, 1e-9, 1, 1], beta=1))
    found = verified(model, scaled(right := fused(model), input_of(right, "Conv"), 1, 1.001)).first_difference
    assert (found.channel, found.witness) == (1, "large random values (scale 1.07e+09) in `x1` [2, 4, 4, 4]")


@pytest.mark.parametrize(("size", "status"), [(1e-23, "mismatch"), (1e-42, "ok")])
def test_only_channels_near_the_subnormal_numbers_are_left_out(size, status):
    model, other = both(lambda n, is_other: n.Mul(n.Tanh(n.input(64, 2)), [1, size * (1 + 0.3 * is_other)]))
    assert verified(model, anonymous(other)).status == status


@pytest.mark.parametrize(("steps", "status"), [(1, "ok"), (20, "mismatch")])
def test_float16s_smallest_numbers_are_a_step_apart(steps, status):
    def make(n, is_other):
        stored = np.full(4, 2.0**-24 * (30 + steps * is_other), np.float16 if is_other else np.float32)
        return n.Mul(n.input(64, 4), n.Cast(stored, to=1))

    assert verified(*both(make)).status == status


def test_weights_too_small_for_float16_may_all_be_raised():
    model = build(
        lambda n: n.MatMul(n.Relu(n.input(8, 1024)), np.abs(n.normal(1024, 4)) * np.float32([1e-12, 1, 1, 1]))
    )
    assert verified(model, in_float16(model)).ok


def test_a_mask_may_saturate_in_float16():
    def make(n):
        x, mask = n.input(2, 8), n.Cast(n.input(2, 8, dtype=np.int64), to=1)
        return n.Softmax(n.Add(x, n.Mul(n.Sub(1.0, mask), -3e38)))

    model = build(make)
    assert verified(model, in_float16(model)).ok


def test_a_narrow_constant_loosens_only_its_own_part():
    def make(n, is_other):
        bias = n.Cast(n.normal(8, scale=1e-3).astype(ml_dtypes.bfloat16), to=1)
        return n.Gemm(n.input(16, 8), n.normal(8, 8) * (1 + 1e-3 * is_other), bias)

    assert verified(*both(make)).status == "mismatch"


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1], [1, 2, 0]])
def test_channels_lie_on_any_axis(order):
    def make(n, is_other):
        scales = np.float32([640, 640, 640, 1e-3 * (1 + 0.01 * is_other)])
        return n.Transpose(n.Mul(n.Tanh(n.input(4, 4, 4)), scales), perm=order)

    model, other = both(make)
    assert verified(model, anonymous(model)).ok
    assert verified(model, anonymous(other)).status == "mismatch"


def test_a_mask_on_no_one_axis_drowns_nothing():
    mask = np.float32(-1e9) * (np.indices((8, 8)).sum(0) % 2).astype(np.float32)
    models = both(lambda n, is_other: n.Add(n.Mul(n.Tanh(n.input(8, 8)), 1.0 + 0.01 * is_other), mask))
    assert verified(models[0], anonymous(models[1])).status == "mismatch"


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_channels_of_one_value(dtype):
    model = build(lambda n: n.bn(n.Gemm(n.input(1, 32), n.normal(32, 2000)), 2000), dtype=dtype)
    right = fused(model)
    for seed in range(4):
        assert verified(model, right, seed=seed).ok
        wrong = scaled(right, input_of(right, "Gemm"), (..., seed), 1.006)
        assert verified(model, wrong, seed=seed).first_difference.channel == seed


@pytest.mark.parametrize(
    ("gain", "offset", "status"), [(1.0, 0, "ok"), (1.0, 1.5e-6, "mismatch"), (1e4, 2e-5, "mismatch")]
)
def test_an_approximated_kernel_is_accurate_to_a_fixed_distance(gain, offset, status):
    def make(n, is_other):
        x = n.Add(n.Tanh(n.input(64, 2)), [0.0, -16.0])
        y = n.Reciprocal(n.Add(n.Exp(n.Neg(x)), 1.0)) if is_other else n.Sigmoid(x)
        return n.Add(n.Mul(y, [gain, 1]), [0.0, offset * is_other])

    model, other = (with_output(version, "y") for version in both(make))
    assert verified(model, anonymous(other)).status == status


@pytest.mark.parametrize("jump", ["ArgMax", "Floor", "NonZero"])
def test_a_jump_within_a_region(jump):
    def make(n):
        y = n.Mul(n.Relu(n.bn(n.conv(n.input(2, 4, 32, 32)))), 100.0)
        return getattr(n, jump)(y, **{"axis": 1} if jump == "ArgMax" else {})

    right = anonymous(fused(model := build(make)))
    assert verified(model, right).ok
    assert verified(model, scaled(right, input_of(right, "Conv"), 1, 1.05)).status == "mismatch"


def test_an_explicit_tolerance_replaces_the_allowance():
    model = build(lambda n: n.bn(n.padded_conv(), gamma=[1, 1e-4, 1, 1], beta=0))
    wrong = scaled(right := fused(model), input_of(right, "Conv"), 1, 1.01)
    assert [verified(model, wrong, tolerance=limit).ok for limit in (None, 1e-4, 1e-8)] == [False, True, False]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 1e-4), (np.float16, 5e-3), (ml_dtypes.bfloat16, 4e-2)]
)
def test_the_reported_tolerances(dtype, tolerance):
    model = build(lambda n: n.bn(n.Gemm(n.input(4, 4), n.normal(4, 4))), dtype=dtype)
    result = verified(model, fused(model))
    assert (result.changes[0].tolerance, result.outputs[0].tolerance) == pytest.approx(
        (tolerance, 10 * tolerance), abs=0
    )


# Rule 3: look where faults hide.


def deep(n, y):
    for _ in range(4):
        y = n.Relu(n.conv(y))
    return y


def strided(n, is_other):
    padding = {"pads": [0, 0, 1, 1]} if is_other else {"auto_pad": "SAME_UPPER"}
    return n.conv(n.input(1, 4, "H", "W"), kernel=(3, 3), strides=[2, 2], **padding)


def rms_norm(n, is_other):
    x = n.input(4, 16)
    return n.Div(x, n.Sqrt(n.Add(n.ReduceMean(n.Mul(x, x), axes=[1]), 0.0 if is_other else 1e-15)))


def masked(n, is_other):
    x, mask = n.input(1, 8), n.Cast(n.input(1, 8, dtype=np.int64), to=1)
    return n.Mul(x, n.Max(mask, 1.0 if is_other else 0.0))


def branching(n, is_other, condition):
    x, (yes, no) = n.input(2, 4, 4, 4), (n.branch(), n.branch())
    graphs = {"then_branch": yes.graph(yes.Neg(x)), "else_branch": no.graph(no.Mul(x, 2.0 + is_other))}
    return n.Tanh(n.If(condition(n, x), **graphs))


def counting(n, is_other):
    body = n.branch()
    step, _, state = body.input(dtype=np.int64), body.input(dtype=bool), body.input(4)
    graph = body.graph(body.Less(step, 5 - is_other), body.Add(state, 1.0))
    return n.Loop(10, np.array(True), n.input(4), body=graph)


def looking_up(n, is_other, shape):
    table = n.normal(5000, 4)
    table[4321, 2] *= 1 + 0.01 * is_other
    return n.Tanh(n.Gather(table, n.Reshape(n.input(*shape, dtype=np.int64), [1, 8])))


def two_flags(n, is_other):
    x, first, second = n.input(4), n.input(dtype=bool), n.input(dtype=bool)
    return n.Where(n.And(first, n.Not(second)), n.Mul(x, 2.0 + is_other), x)


HIDDEN = {
    "a bound": (lambda n, other: deep(n, n.Clip(n.conv(), 0.0, 100.0 + other)), "large random values"),
    "silence": (rms_norm, "zeros"),
    "an epsilon": (
        lambda n, o: n.LayerNormalization(n.input(4, 64), n.positive(64), epsilon=(2 - o) * 1e-6),
        "small random",
    ),
    "a longer sequence": (lambda n, o: n.Slice(n.input(1, "S"), [0], [100 if o else 999], [1]), "[1, 129]"),
    "a large count": (lambda n, other: n.Min(n.input(3, dtype=np.int64), 9 if other else 99), "the value 98"),
    "odd sides": (strided, "[1, 4, 65, 257]"),
    "a second batch": (lambda n, other: n.Reshape(n.input("N", 2, 3), [1, -1] if other else [-1, 6]), "[2, 2, 3]"),
    "a zero in a mask": (masked, "the value -1 in `x2`"),
    "a count": (lambda n, other: n.Min(n.input(3, dtype=np.int64), 1 if other else 9), "the value 8"),
    "a flag": (lambda n, other: n.Where(n.input(dtype=bool), n.input(4), 1.0 + other), "`x1` false"),
    "one flag of two": (two_flags, "`x3` false"),
    "a branch": (lambda n, other: branching(n, other, lambda n, x: n.Less(n.Size(x), 1000)), "other branch"),
    "a loop's end": (counting, "the value 4"),
    "a row": (lambda n, other: looking_up(n, other, (1, 8)), "the value 4321"),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_fault_that_ordinary_inputs_miss(name):
    make, witness = HIDDEN[name]
    model, other = both(make)
    other.graph.output[0].CopyFrom(model.graph.output[0])
    assert verified(model, anonymous(model)).ok
    result = verified(model, anonymous(other))
    assert (result.status, witness in result.first_difference.witness, witness in result.message) == (
        "mismatch",
        True,
        True,
    )
    assert verified(model, other).status == "mismatch"


@pytest.mark.parametrize(("factor", "status"), [(1, "ok"), (2, "unverified")])
def test_a_row_that_no_input_is_known_to_read(factor, status):
    model = build(lambda n: n.Gather(n.normal(100, 4), n.Add(n.input(8, dtype=np.int64), 1)))
    assert verified(model, scaled(anonymous(model), input_of(model, "Gather", 0), 77, factor)).status == status


def test_random_operators_draw_the_same_numbers():
    model = build(lambda n: n.Mul(y := n.bn(n.conv()), n.RandomUniformLike(y)))
    assert verified(model, right := anonymous(fused(model))).ok
    assert verified(model, scaled(right, input_of(right, "Conv"), 1, 1.001)).status == "mismatch"


def test_a_size_that_the_model_never_meets_is_no_witness():
    model, other = both(strided)
    for version in (model, other):
        version.graph.input[0].CopyFrom(helper.make_tensor_value_info("x1", TensorProto.FLOAT, [1, 4, 8, 8]))
    assert verified(model, other).ok


def test_a_size_at_which_the_original_fails_is_no_witness():
    assert (
        verified(*both(lambda n, other: n.Reshape(n.input("N", 2, 3), [1, -1] if other else [1, 6]))).changes[0].passed
    )


def test_a_declared_shape_that_breaks_another_batch():
    def make(n):
        x = n.input("N", 4)
        return n.Neg(n.Abs(n.Add(n.Abs(n.Neg(n.ReduceSum(x, [0]))), x)))

    model = build(make)
    other = copied(model)
    other.graph.value_info.extend(
        helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, [1, 4]) for node in other.graph.node[:-1]
    )
    with pytest.raises(Exception, match="Shape mismatch"):
        run(other, {"x1": np.ones((2, 4), np.float32)})
    assert "[2, 4]" in verified(model, other).first_difference.witness


@pytest.mark.parametrize(("before", "status"), [("Sigmoid", "ok"), ("Relu", "mismatch")])
def test_probes_stay_within_a_tensors_range(before, status):
    def make(n, is_other):
        y = getattr(n, before)(n.input(4, 4))
        bounds = n.const(0.0), n.const(6.0)
        return n.Neg(n.Identity(y) if is_other else n.Clip(y, *bounds))

    assert verified(*both(make)).status == status


# Rule 4: names are hints.


@pytest.mark.parametrize("upstream", ["Tanh", "Mystery"])
def test_a_leaf_that_is_computed_from_within_the_region(upstream):
    def make(n):
        raw = n.conv(getattr(n, upstream)(n.input(2, 4, 4, 4), domain="vendor" * (upstream == "Mystery")))
        return n.conv(n.Concat(raw, n.Tanh(n.bn(raw)), axis=1), (8, 4))

    right = fused(model := build(make))
    assert verified(model, right, own_output=True).ok
    assert verified(model, scaled(right, input_of(right, "Conv", nth=1), 1, 1.001)).status == "mismatch"


def test_leaves_that_depend_on_each_other():
    def gated(n, fused_form):
        x = n.input(4, 4)
        gate = n.Sigmoid(x)
        product = n.QuickGelu(x, alpha=1.0, domain="com.microsoft") if fused_form else n.Mul(x, gate)
        return [n.Neg(product), gate]

    model, other = both(gated)
    other.graph.output[0].CopyFrom(model.graph.output[0])
    assert verified(model, other).ok


@pytest.mark.parametrize(("second", "status"), [("Relu", "ok"), ("Abs", "mismatch")])
def test_equal_tensors_may_be_merged(second, status):
    def make(n, is_other):
        x = n.input(4, 4)
        a, b = n.Relu(x), getattr(n, second)(x)
        return n.Add(a, a if is_other else b)

    assert verified(*both(make)).status == status


def rescaled(factors):
    """Three layers whose channels are rescaled in turn. They compute the same if the last factor is 1."""

    def make(n, is_other):
        y, before = n.input(2, 4, 4, 4), np.ones(4)
        for factor in factors:
            after = np.array(factor if is_other else [1] * 4)
            weights = n.normal(4, 4, 1, 1) * (after[:, None] / before)[..., None, None]
            y, before = n.Relu(n.Conv(y, weights.astype(np.float32))), after
        return n.Sigmoid(n.Add(y, 100.0))

    return both(make)


@pytest.mark.parametrize(("last", "status"), [(1, "ok"), (1.001, "mismatch"), (2, "mismatch")])
def test_a_rescaling_must_be_undone(last, status):
    result = verified(*rescaled([[1, 4, 1, 1], [1, 1, 0.1, 1], [1, 1, 1, last]]))
    assert (result.status, any("different tensors" in warning for warning in result.warnings)) == (
        status,
        status == "ok",
    )


@pytest.mark.parametrize(("taken", "status"), [(0.5, "ok"), (0.5002, "mismatch"), (0, "mismatch")])
def test_a_bias_may_move_between_the_terms_of_a_sum(taken, status):
    def make(n, is_other):
        x, biases = n.input(4, 4), np.float32([[0.5] * 4, [-taken] * 4]) * is_other
        return n.Add(*(n.Gemm(x, n.normal(4, 4), bias) for bias in biases))

    assert verified(*both(make)).status == status


def test_fuse_allows_its_own_output_no_moved_name():
    assert verified(*rescaled([[1, 4, 1, 1], [1] * 4]), own_output=True).status == "mismatch"


@pytest.mark.parametrize("upstream", ["Tanh", "Mystery"])
def test_a_fault_among_moved_names_is_located(upstream):
    def make(n):
        y = getattr(n, upstream)(n.input(2, 4, 4, 4), domain="vendor" * (upstream == "Mystery"))
        for _ in range(3):
            y = n.LeakyRelu(n.bn(n.conv(n.bn(n.conv(y)))))
        return y

    right = with_old_names(model := build(make), fused(model))
    assert verified(model, right).ok
    found = verified(model, scaled(right, input_of(right, "Conv", nth=3), 1, 1.001)).first_difference
    assert found.node == [node.name for node in right.graph.node if node.op_type == "LeakyRelu"][1]


def test_inner_tensors_may_change_their_type():
    def make(n, is_other):
        to, dtype = (1, np.float32) if is_other else (11, np.float64)
        x, weights = n.Cast(n.input(4, 4), to=to), n.rng.standard_normal((4, 4)).astype(dtype)
        return n.Cast(n.Tanh(n.MatMul(x, weights)), to=1)

    assert verified(*both(make)).ok


# The interface.


@pytest.mark.parametrize(
    ("stated", "status"), [(["N", 4], "ok"), (None, "ok"), ([1, 4], "ok"), (["N", 4, 1], "mismatch")]
)
def test_an_outputs_shape_may_be_stated_differently(stated, status):
    model = build(lambda n: n.Relu(n.input("N", 4)))
    other = copied(model)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("relu2", TensorProto.FLOAT, ["N", "C"]))
    other.graph.output[0].CopyFrom(helper.make_tensor_value_info("relu2", TensorProto.FLOAT, stated))
    result = verified(model, other)
    assert (result.status, len(result.warnings)) == (status, status == "ok")


def test_many_warnings_of_one_kind_are_one_short_line():
    model = build(lambda n: [n.Mystery(n.input("N"), domain="vendor") for _ in range(50)])
    other = copied(model)
    helper.set_model_props(other, {f"key{number}": "" for number in range(50)})
    for value in other.graph.output:
        value.type.tensor_type.shape.dim.add(dim_value=1)
    warnings = verified(model, other).warnings
    assert (len(warnings), max(map(len, warnings)) < 250) == (3, True)


def test_weights_in_attributes_have_their_rounding_too():
    def model(n):
        ml = {"domain": "ai.onnx.ml"}
        scaled = n.Scaler(n.input(64, 2), offset=[-1.1, 0.7], scale=[0.9, 1.3], **ml)
        # On small values the intercept cancels all but a thousandth of the offsets' part.
        return n.LinearRegressor(scaled, coefficients=[1.7, 0.3], intercepts=[-1.409], **ml)

    original = build(model)
    assert verified(original, fused(original)).ok


@pytest.mark.parametrize(("factor", "status"), [(1.0, "ok"), (1.01, "mismatch")])
def test_two_operators_may_round_a_long_mean_differently(factor, status):
    def model(mean):
        return build(lambda n: n.Mul(mean(n, n.input(1, 8, 112, 112)), n.positive(8, 1, 1)))

    first = model(lambda n, x: n.ReduceMean(x, axes=[2, 3]))
    second = model(lambda n, x: n.GlobalAveragePool(x if factor == 1 else n.Mul(x, factor)))
    second.graph.node[-1].output[0] = second.graph.output[0].name = first.graph.output[0].name
    flat = np.broadcast_to(np.linspace(0.1, 0.9, 8, dtype=np.float32).reshape(1, 8, 1, 1), (1, 8, 112, 112))
    assert bnfold.verify(first, second, inputs=flat.copy()).status == status
