"""Differences that ordinary inputs don't reach. None of them may pass, and their harmless twins must."""

from functools import partial

import numpy as np
import onnx
import pytest
from onnx import helper

from bnfold.verification.change_batch import ChangeBatch
from tests.helpers.nets import Net, run
from tests.helpers.pairs import anonymous, copied, in_float16, verified

ML = {"domain": "ai.onnx.ml"}
NAN, INF = np.float32("nan"), np.float32("inf")


def built(make, value, wrap=lambda n, make: make(n, n.input)):
    """The result is always named `y`. The inner names are numbered, so they shift when a node is dropped."""
    n = Net(opset=19, ir=9)
    result = wrap(n, lambda n, given: make(n, given, value))
    n.nodes.append(helper.make_node("Identity", [result], ["y"]))
    model = n.model("y")
    for opset in model.opset_import:
        opset.version = 3 if opset.domain == "ai.onnx.ml" else opset.version
    declared = model.graph.output[0].type.tensor_type
    declared.ClearField("shape")
    return model


def pair(make, first, second, **options):
    return [built(make, value, **options) for value in (first, second)]


def stem(n, x, stride=4):
    return n.conv(x, (3, 4), (stride, stride), strides=[stride, stride])


def pool(op, stride=4, shape=(1, 3, "H", "W"), **fixed):
    def make(n, given, attributes):
        x = stem(n, given(*shape), stride)
        return n.GlobalAveragePool(getattr(n, op)(x, **fixed, **attributes))

    return make


def positions(by, stride=1, length="T", start=0, cut=None, multiple=1):
    def make(n, given, edit):
        x, table = given(1, length, 8), edit(np.random.default_rng(0).standard_normal((512, 8), np.float32))
        x = n.Slice(n.Reshape(n.Reshape(x, [-1, multiple, 8]), [1, -1, 8]), [start], [cut or 1 << 40], [1], [stride])
        count = n.Shape(x, start=1, end=2)
        if by == "Slice":
            return n.Add(x, n.Slice(table, [0], count, [0]))
        return n.Add(x, n.Gather(table, n.Range(0, n.Squeeze(count), 1)))

    return make


def whole(table):
    return table


def first_384(table):
    return table[:384]


def with_row_400_negated(table):
    return table * np.where(np.arange(512) == 400, -1, 1).astype(np.float32)[:, None]


def tree(n, given, changes):
    """Ten tests in a row, each of another feature, so that random values don't reach the last."""
    depth = 10
    values = [1000.0 * (at + 1) for at in range(depth)] + [0.0] * (depth + 1)
    attributes = {
        "nodes_treeids": [0] * (2 * depth + 1),
        "nodes_nodeids": list(range(2 * depth + 1)),
        "nodes_featureids": [*range(depth), *[0] * (depth + 1)],
        "nodes_modes": ["BRANCH_LEQ"] * depth + ["LEAF"] * (depth + 1),
        "nodes_values": values,
        "nodes_missing_value_tracks_true": [0] * (2 * depth + 1),
        "nodes_truenodeids": [*range(depth + 1, 2 * depth + 1), *[0] * (depth + 1)],
        "nodes_falsenodeids": [*range(1, depth + 1), *[0] * (depth + 1)],
        "target_treeids": [0] * (depth + 1),
        "target_nodeids": list(range(depth, 2 * depth + 1)),
        "target_ids": [0] * (depth + 1),
        "target_weights": [float(at + 1) for at in range(depth + 1)],
    }
    for name, (at, value) in changes.items():
        attributes[name][at] = value
    return n.TreeEnsembleRegressor(given("N", depth), n_targets=1, **attributes, **ML)


def swapped(values, first=17, second=83):
    values = list(values)
    values[first], values[second] = values[second], values[first]
    return values


NAMES = [f"class {at}" for at in range(100)]


def labelled(n, given, labels):
    best = n.ArgMax(n.MatMul(given("N", 8), n.normal(8, 100)), axis=1, keepdims=0)
    return n.Gather(np.array(labels, object if isinstance(labels[0], str) else None), best)


def classifier(n, given, labels):
    weights = n.normal(100, 8) * np.where(np.isin(np.arange(100), (17, 83)), 0.01, 1)[:, None]
    options = {"coefficients": weights.ravel().tolist(), "intercepts": [0.0] * 100, "classlabels_strings": labels}
    return n.LinearClassifier(given("N", 8), outputs=2, **options, **ML)[0]


def encoder(n, given, mapping):
    keys, values = mapping
    return n.LabelEncoder(given("N", dtype=object), keys_strings=keys, values_int64s=list(values), **ML)


def before_a_layer(n, given, guard):
    return n.Tanh(n.MatMul(guard(n, given("N", 8)), n.normal(8, 4)))


def index(n, given, clamp):
    return n.Gather(n.normal(50, 8), clamp(n, given("N", 4, dtype=np.int64)))


def of_integers(n, given, compute):
    return compute(n, given("N", 4, dtype=np.int64))


def of_floats(n, given, compute):
    return compute(n, given("N", 300))


def nothing(n, x):
    return x


def no_nan(n, x, fill=0.0):
    return n.Where(n.IsNaN(x), fill, x)


def flagged(fills, n, x):
    is_nan, zero = n.IsNaN(x), n.const(0.0)
    return n.Add(n.Tanh(n.Where(is_nan, zero, x) if fills else n.Identity(x)), n.Cast(is_nan, to=1))


def scaled_rows(n, given, is_folded):
    table, rows = n.normal(300, 4), best(n, given("N", 300))
    return n.Gather(2 * table, rows) if is_folded else n.Mul(n.Gather(table, rows), 2.0)


def of_a_mask(n, _, compute):
    n.inputs.append(helper.make_tensor_value_info("mask", onnx.TensorProto.INT64, [1, 8]))
    return compute(n, "mask")


def narrowed(n, x, to=onnx.TensorProto.INT32):
    return n.Cast(n.Cast(x, to=to), to=onnx.TensorProto.INT64)


def best(n, x):
    return n.ArgMax(x, axis=1)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def deep_row(last):
    return np.float32([[1e5] * 9 + [last]])


WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2]}
# The model, its two versions, and an input on which onnxruntime shows that they differ.
DIFFERENT = {
    "ceil_mode": (pool("MaxPool", kernel_shape=[2, 2], strides=[2, 2]), {"ceil_mode": 1}, {}, normal(1, 3, 12, 12)),
    "ceil_mode at an even size": (pool("MaxPool", 1, **WINDOW), {}, {"ceil_mode": 1}, normal(1, 3, 4, 4)),
    "padding at one remainder of five": (
        pool("AveragePool", 8, kernel_shape=[5, 5], strides=[5, 5]),
        {"pads": [0, 0, 1, 1]},
        {},
        normal(1, 3, 72, 72),
    ),
    "positions cut": (positions("Slice"), whole, first_384, normal(1, 400, 8)),
    "positions cut behind a stride": (positions("Gather", stride=4), whole, first_384, normal(1, 1600, 8)),
    "positions cut behind an offset": (positions("Slice", start=30), whole, first_384, normal(1, 420, 8)),
    "a limit, in blocks of 32": (
        lambda n, given, cut: positions("Slice", cut=cut, multiple=32)(n, given, whole),
        300,
        None,
        normal(1, 320, 8),
    ),
    "a guard whose test stays": (before_a_layer, partial(flagged, True), partial(flagged, False), np.full((1, 8), NAN)),
    "a late position": (positions("Slice"), whole, with_row_400_negated, normal(1, 401, 8)),
    "a deep threshold": (tree, {}, {"nodes_values": (9, 10001.0)}, deep_row(10000.5)),
    "a deep comparison": (tree, {}, {"nodes_modes": (9, "BRANCH_LT")}, deep_row(10000)),
    "a deep leaf": (tree, {}, {"target_weights": (0, 2.0)}, deep_row(1e5)),
    "a tree's missing value": (tree, {}, {"nodes_missing_value_tracks_true": (9, 1)}, deep_row(NAN)),
    "an encoder's values": (encoder, (NAMES, range(100)), (NAMES, swapped(range(100))), np.array(NAMES, object)),
    "an imputed value": (
        lambda n, given, fill: n.Imputer(given(1, 2), imputed_value_floats=[0.0, fill], replaced_value_float=NAN, **ML),
        1.0,
        2.0,
        np.full((1, 2), NAN),
    ),
    "a binarizer": (lambda n, given, at: n.Binarizer(given(1), threshold=at, **ML), 2e9, 3e9, np.float32([2.5e9])),
    "no guard against NaN": (before_a_layer, no_nan, nothing, np.full((1, 8), NAN)),
    "another fill for NaN": (before_a_layer, no_nan, lambda n, x: no_nan(n, x, 1.0), np.full((1, 8), NAN)),
    "no x == x": (before_a_layer, lambda n, x: n.Where(n.Equal(x, x), x, 0.0), nothing, np.full((1, 8), NAN)),
    "no guard against -inf": (
        before_a_layer,
        lambda n, x: n.Where(n.IsInf(x), 0.0, x),
        lambda n, x: n.Where(n.IsInf(x, detect_negative=0), 0.0, x),
        np.full((1, 8), -INF),
    ),
    "no |x| < inf": (
        before_a_layer,
        lambda n, x: n.Where(n.Less(n.Abs(x), INF), x, 0.0),
        nothing,
        np.full((1, 8), INF),
    ),
    "no Max": (index, lambda n, x: n.Max(x, 0), nothing, np.full((1, 4), -1)),
    "no Min": (index, lambda n, x: n.Min(x, 49), nothing, np.full((1, 4), 50)),
    "no Mod": (index, lambda n, x: n.Mod(x, 50), nothing, np.full((1, 4), 50)),
    "no Abs": (index, lambda n, x: n.Abs(x), nothing, np.full((1, 4), -1)),
    "no Where": (index, lambda n, x: n.Where(n.Less(x, 0), 0, x), nothing, np.full((1, 4), -1)),
    "fmod": (of_integers, lambda n, x: n.Mod(x, 50), lambda n, x: n.Mod(x, 50, fmod=1), np.full((1, 4), -1)),
    "a narrowed hash": (
        of_integers,
        lambda n, x: n.Mod(n.Mul(x, 31), 1009),
        lambda n, x: n.Cast(n.Mod(n.Mul(n.Cast(x, to=6), np.int32(31)), np.int32(1009)), to=7),
        np.full((1, 4), 1 << 40),
    ),
    "integers through floats": (of_integers, nothing, lambda n, x: narrowed(n, x, 1), np.full((1, 4), 2**24 + 1)),
    "> and >=": (
        of_floats,
        lambda n, x: n.Greater(x, 77.0),
        lambda n, x: n.GreaterOrEqual(x, 77.0),
        np.full((1, 300), 77, np.float32),
    ),
    "no fill for -999": (
        of_floats,
        lambda n, x: n.Where(n.Equal(x, -999.0), 0.0, x),
        nothing,
        np.full((1, 300), -999.0, "f"),
    ),
    "two columns' limits": (
        lambda n, given, limits: n.Min(given(1, 3), limits),
        [1e5, 2e5, 3e5],
        [2e5, 1e5, 3e5],
        np.full((1, 3), 1e6, np.float32),
    ),
    "a division in floats": (
        of_integers,
        lambda n, x: n.Div(x, 3),
        lambda n, x: n.Cast(n.Div(n.Cast(x, to=1), 3.0), to=7),
        np.full((1, 4), 1 << 40),
    ),
    "a bit mask": (of_integers, lambda n, x: n.BitwiseAnd(x, 0xFFFF), nothing, np.full((1, 4), 1 << 16)),
    "a window of attention": (lambda n, given, k: n.Trilu(given("T", "T"), k, upper=0), 300, 400, normal(302, 302)),
    "the end of a strided Slice": (
        lambda n, given, end: n.Slice(stem(n, given(1, 3, "H", "W")), [0], [end], [2], [2]),
        1 << 40,
        -1,
        normal(1, 3, 12, 12),
    ),
    "a Resize's coordinates": (
        lambda n, given, mode: n.Resize(
            stem(n, given(1, 3, "H", "W")), "", [1, 1, 0.5, 0.5], mode="linear", coordinate_transformation_mode=mode
        ),
        "half_pixel",
        "half_pixel_symmetric",
        normal(1, 3, 20, 20),
    ),
    "a far clamp": (
        of_floats,
        lambda n, x: n.Min(n.Mul(x, 0.001), 1e5),
        lambda n, x: n.Mul(x, 0.001),
        np.full((1, 300), 1e9, np.float32),
    ),
}
# Without names, the tensor that would reach these is computed within the region.
COMPUTED = {
    "two labels": (labelled, NAMES, swapped(NAMES), normal(5000, 8)),
    "two numbers": (labelled, list(range(100)), swapped(range(100)), normal(5000, 8)),
    "two encoded labels": (
        lambda n, given, labels: n.LabelEncoder(
            best(n, given("N", 100)), keys_int64s=range(100), values_strings=labels, **ML
        ),
        NAMES,
        swapped(NAMES),
        normal(5000, 100),
    ),
    "a class in a byte": (of_floats, best, lambda n, x: narrowed(n, best(n, x), 2), normal(300, 300)),
}
SAME = {
    "ceil_mode without a stride": (pool("MaxPool", kernel_shape=[3, 3]), {"ceil_mode": 1}, {}),
    "ceil_mode at a fixed size": (pool("MaxPool", shape=(1, 3, 36, 36), **WINDOW), {"ceil_mode": 1}, {}),
    "ceil_mode with one pixel": (pool("AveragePool", **WINDOW), {"count_include_pad": 1}, {}),
    "defaults written out": (pool("MaxPool", **WINDOW), {}, {"ceil_mode": 0, "pads": [0] * 4, "auto_pad": "NOTSET"}),
    "positions beyond a fixed length": (positions("Slice", length=128), whole, first_384),
    "positions beyond a limit": (positions("Gather", cut=256), whole, first_384),
    "more positions": (positions("Slice"), first_384, whole),
    "a leaf's unused threshold": (tree, {}, {"nodes_values": (15, 7.0)}),
    "an encoder in another order": (encoder, (NAMES, range(100)), (swapped(NAMES), swapped(range(100)))),
    "labels that no class has": (labelled, [*NAMES, "a", "b"], [*NAMES, "b", "a"]),
    "a guard spelled otherwise": (before_a_layer, no_nan, lambda n, x: n.Where(n.Equal(x, x), x, 0.0)),
    "a second guard": (before_a_layer, lambda n, x: no_nan(n, no_nan(n, x)), no_nan),
    "a guard on integers": (of_integers, lambda n, x: no_nan(n, n.Cast(x, to=1)), lambda n, x: n.Cast(x, to=1)),
    "a clamp spelled otherwise": (index, lambda n, x: n.Clip(x, 0, 49), lambda n, x: n.Min(n.Max(x, 0), 49)),
    "a clamp as a Where": (index, lambda n, x: n.Max(x, 0), lambda n, x: n.Where(n.Less(x, 0), 0, x)),
    "a clamp after a Mod": (index, lambda n, x: n.Clip(n.Mod(x, 50), 0, 49), lambda n, x: n.Mod(x, 50)),
    "a clamp of a class": (of_floats, lambda n, x: n.Clip(best(n, x), 0, 299), best),
    "an index in int32": (index, nothing, lambda n, x: n.Cast(x, to=6)),
    "a computed index in int32": (
        index,
        lambda n, x: narrowed(n, n.Add(x, 1), onnx.TensorProto.INT64),
        lambda n, x: narrowed(n, n.Add(x, 1)),
    ),
    "a small division in floats": (
        of_floats,
        lambda n, x: n.Div(best(n, x), 3),
        lambda n, x: n.Cast(n.Div(n.Cast(best(n, x), to=1), 3.0), to=7),
    ),
    "a mask in int32": (of_a_mask, nothing, narrowed),
    "a factor folded into a table": (scaled_rows, False, True),
    "a class in int32": (of_floats, best, lambda n, x: narrowed(n, best(n, x))),
    "a remainder in int32": (of_integers, lambda n, x: n.Mod(x, 1009), lambda n, x: narrowed(n, n.Mod(x, 1009))),
    "x < 5 and x <= 4": (of_integers, lambda n, x: n.Less(x, 5), lambda n, x: n.LessOrEqual(x, 4)),
    "2x > 10 and x > 5": (of_floats, lambda n, x: n.Greater(n.Mul(x, 2.0), 10.0), lambda n, x: n.Greater(x, 5.0)),
}


def differ(model, other, x):
    expected = run(model, {"x1": x})[0]
    try:
        actual = run(other, {"x1": x})[0]
    except Exception:
        return True
    return not np.array_equal(expected, actual, equal_nan=expected.dtype.kind == "f")


def in_a_branch(n, make):
    """In the branch that a true flag doesn't take. The other branch has the same nodes in both models."""
    branch, usual = n.branch(), n.branch()
    result = branch.Cast(branch.Reshape(make(branch, n.input), [-1]), to=1)
    graphs = {"then_branch": usual.graph(usual.Identity([0.0])), "else_branch": branch.graph(result)}
    return n.If(n.input(dtype=bool), **graphs)


def in_a_function(n, make):
    body = n.branch()
    result = make(body, n.input)
    constants = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in body.initializers]
    opsets, x = [helper.make_opsetid("", 19)], n.inputs[0].name
    n.functions.append(helper.make_function("local", "Body", [x], [result], constants + body.nodes, opsets))
    return n.Body(x, domain="local")


@pytest.mark.parametrize("rename", [copied, anonymous])
@pytest.mark.parametrize("name", DIFFERENT)
def test_a_difference_gets_a_counterexample(name, rename):
    *versions, x = DIFFERENT[name]
    model, other = pair(*versions)
    assert differ(model, other, x)
    result = verified(model, rename(other))
    assert result.status == "mismatch", result.message


@pytest.mark.parametrize("rename", [copied, anonymous])
@pytest.mark.parametrize("name", COMPUTED)
def test_a_difference_behind_a_computed_index_does_not_pass(name, rename):
    *versions, x = COMPUTED[name]
    model, other = pair(*versions)
    assert differ(model, other, x)
    assert verified(model, rename(other)).status in (["mismatch"] if rename is copied else ["mismatch", "unverified"])


@pytest.mark.parametrize("rename", [copied, anonymous])
@pytest.mark.parametrize("name", SAME)
def test_a_difference_that_cannot_matter_passes(name, rename):
    model, other = pair(*SAME[name])
    result = verified(model, rename(other))
    assert result.ok, result.message


NESTED = ["ceil_mode", "positions cut", "no guard against NaN", "no Max", "a narrowed hash"]


@pytest.mark.parametrize("wrap", [in_a_branch, in_a_function])
@pytest.mark.parametrize("name", NESTED)
def test_a_difference_within_a_subgraph_or_a_function(name, wrap):
    model, other = pair(*DIFFERENT[name][:3], wrap=wrap)
    assert verified(model, other).status == "mismatch"
    assert verified(model, anonymous(other)).status != "ok"


@pytest.mark.parametrize("wrap", [in_a_branch, in_a_function])
@pytest.mark.parametrize("name", ["ceil_mode with one pixel", "a guard spelled otherwise", "a clamp of a class"])
def test_a_harmless_difference_within_a_subgraph_or_a_function(name, wrap):
    result = verified(*pair(*SAME[name], wrap=wrap))
    assert result.ok, result.message


def test_a_label_that_no_input_gives_is_not_checked():
    result = verified(*pair(classifier, NAMES, swapped(NAMES)))
    assert (result.status, "'class 17'" in result.message) == ("unverified", True)


def test_a_length_that_is_too_large_to_run_is_not_checked(monkeypatch):
    monkeypatch.setattr("bnfold.data.input_shapes._MOST_BYTES_OF_A_LENGTH", 0)
    result = verified(*pair(positions("Slice"), whole, first_384))
    assert (result.status, "could not be run" in result.message) == ("unverified", True)


@pytest.mark.parametrize("name", ["ceil_mode", "positions cut", "no guard against NaN"])
def test_neither_given_data_nor_float16_hides_a_difference(name, tmp_path):
    model, other = pair(*DIFFERENT[name][:3])
    np.save(
        tmp_path / "x.npy", normal(*[dim.dim_value or 16 for dim in model.graph.input[0].type.tensor_type.shape.dim])
    )
    assert verified(model, other, inputs=tmp_path / "x.npy").status == "mismatch"
    assert verified(model, in_float16(other)).status == "mismatch"
    assert verified(model, in_float16(model)).ok


def test_two_ways_to_round_a_tie_do_not_pass():
    model, other = pair(of_floats, lambda n, x: n.Round(x), lambda n, x: n.Floor(n.Add(x, 0.5)))
    assert differ(model, other, np.full((1, 300), 0.5, np.float32))
    assert verified(model, other).status != "ok"


def test_a_condition_that_no_input_makes_false_is_not_checked():
    model, other = pair(of_floats, lambda n, x: n.Where(n.Equal(n.Sub(x, x), 0.0), x, 0.0), nothing)
    assert differ(model, other, np.full((1, 300), NAN))
    assert verified(model, other).status == "unverified"


def test_a_setting_with_no_known_counterexample_is_not_checked():
    def suppressed(n, given, overlap):
        return n.NonMaxSuppression(given(1, 20, 4), n.Sigmoid(given(1, 1, 20)), [100], [overlap], [0.3])

    assert verified(*pair(suppressed, 0.95, 0.96)).status == "unverified"
    assert verified(built(suppressed, 0.95), anonymous(built(suppressed, 0.95))).ok


def test_a_decoder_gets_a_past_as_long_as_its_table():
    def decoder(n, given, edit):
        x, past = given(1, "steps", 8), given(1, "past", 8)
        n.inputs.append(helper.make_tensor_value_info("mask", onnx.TensorProto.FLOAT, [1, "total"]))
        keys = n.Concat(past, n.Tanh(x), axis=1)
        placed = n.Add(keys, n.Slice(edit(normal(512, 8)), [0], n.Shape(keys, start=1, end=2), [0]))
        return n.MatMul("mask", placed)

    assert verified(*pair(decoder, whole, first_384)).status == "mismatch"
    assert verified(*pair(decoder, first_384, whole)).ok


@pytest.mark.parametrize(("limit", "status"), [(1e5, "ok"), (5e3, "mismatch")])
def test_float16_may_round_a_threshold_but_not_move_it(limit, status):
    model, other = pair(of_floats, lambda n, x: n.Clip(x, 0.0, 1e5), lambda n, x: n.Clip(x, 0.0, limit))
    assert verified(model, in_float16(other)).status == status


def test_a_size_is_not_given_a_large_integer(monkeypatch):
    def refusing_large_sizes(batch, test_input, run=ChangeBatch.run):
        assert np.max(test_input.values.get("x1", 0)) < 100
        return run(batch, test_input)

    def zeros(n, given, size):
        return n.ConstantOfShape(size(n, given(1, dtype=np.int64)))

    monkeypatch.setattr(ChangeBatch, "run", refusing_large_sizes)
    model, other = pair(zeros, lambda n, x: n.Add(x, x), lambda n, x: n.Mul(x, 2))
    assert verified(model, anonymous(other)).ok


@pytest.mark.parametrize(("trips", "status"), [(10, "ok"), (11, "mismatch")])
def test_a_loops_counter_stays_below_its_trip_count(trips, status):
    def summed(n, given, limit):
        body = n.branch()
        counter, going, total = body.input(dtype=np.int64), body.input(dtype=bool), body.input(4)
        graph = body.graph(body.Identity(going), body.Add(total, body.Cast(body.Min(counter, limit), to=1)))
        return n.Loop(trips, np.array(True), given(4), body=graph)

    assert verified(*pair(summed, 9, 1000)).status == status
