"""The file holds at sizes and on branches that the samples didn't show, and its result says only what is true."""

import re

import numpy as np
import pytest

import bnfold
from bnfold.quantization import steps
from bnfold.runtime.runners import FileRunner
from tests.helpers.int8 import normal, output_of, snr
from tests.helpers.nets import build, run
from tests.helpers.quantizing import in_int8

RANDOM = np.random.default_rng(0)


def pooled_tokens(n, pool, limit=None):
    x = n.Gather(n.normal(500, 32), ids := n.input("batch", "tokens", dtype=np.int64))
    if limit:
        x = n.Add(x, n.Slice(n.normal(limit, 32, scale=0.1), [0], n.Gather(n.Shape(ids), [1])))
    x = n.MatMul(x, n.normal(32, 32, scale=0.2), name="before")
    pooled = n.ReduceSum(x, [1], keepdims=0) if pool == "ReduceSum" else getattr(n, pool)(x, axes=[1], keepdims=0)
    return n.Gemm(n.Relu(n.Gemm(pooled, n.normal(32, 32), name="after")), n.normal(32, 4))


@pytest.mark.parametrize(
    ("pool", "limit", "calibrated", "later", "grows"),
    [
        ("ReduceSum", None, 16, 256, True),
        ("ReduceSum", 40, 16, 40, True),
        ("ReduceL2", None, 16, 256, True),
        ("ReduceMean", None, 256, 16, True),
        ("ReduceMax", None, 16, 64, False),
    ],
)
def test_a_tensor_that_grows_with_a_free_size_stays_in_float(pool, limit, calibrated, later, grows):
    model, fresh = build(lambda n: pooled_tokens(n, pool, limit)), RANDOM.integers(0, 500, (64, later))
    made = in_int8(model, RANDOM.integers(0, 500, (64, calibrated)))
    reasons = {entry.node: entry.reason for entry in made.result.float_nodes}
    assert ("its range grows" in reasons.get("after", ""), "before" in reasons) == (grows, False)
    assert snr(output_of(model, fresh), output_of(made.model, fresh)) > 18


def test_a_sum_over_a_fixed_size_is_quantized():
    model = build(lambda n: n.Gemm(n.ReduceSum(n.input("batch", 16, 8), [1], keepdims=0), n.normal(8, 4)))
    assert in_int8(model, normal(64, 16, 8)).result.int8_share == 1


def with_branches(n, operator):
    x, flag = n.Relu(n.MatMul(n.input(1, 16), n.normal(16, 16), name="before")), n.input(dtype=np.bool_)
    if operator == "Where":
        return n.MatMul(n.Where(flag, x, n.Mul(x, 8.0)), n.normal(16, 4), name="after")
    graphs = {}
    for name, scale in (("then_branch", 1), ("else_branch", 8)):
        inner = n.branch()
        graphs[name] = inner.graph(inner.Mul(x, float(scale)))
    return n.MatMul(n.If(flag, **graphs), n.normal(16, 4), name="after")


@pytest.mark.parametrize("operator", ["If", "Where"])
@pytest.mark.parametrize("takes_both", [False, True])
def test_what_follows_a_branch_that_no_sample_takes_stays_in_float(operator, takes_both):
    model = build(lambda n: with_branches(n, operator))
    x, flag = (value.name for value in model.graph.input)
    samples = [{x: row[None], flag: np.array(not takes_both or at % 2 == 0)} for at, row in enumerate(normal(64, 16))]
    result = bnfold.quantize(model, inputs=samples)
    reasons = {entry.node: entry.reason for entry in result.float_nodes}
    assert list(reasons) == ([] if takes_both else ["after"]) and all(
        "no calibration sample" in why for why in reasons.values()
    )
    fresh = [{x: row[None], flag: np.array(False)} for row in normal(32, 16, seed=1)]
    assert snr(*([run(version, feeds)[0] for feeds in fresh] for version in (model, result.model))) > 20


def test_a_test_of_a_shape_before_a_squeeze_keeps_nothing_in_float():
    def make(n):
        x = n.MatMul(n.input("batch", 1, 16), n.normal(16, 16))
        squeezing, passing = n.branch(), n.branch()
        graphs = {
            "then_branch": squeezing.graph(squeezing.Squeeze(x, [1])),
            "else_branch": passing.graph(passing.Flatten(x)),
        }
        return n.MatMul(n.If(n.Equal(n.Gather(n.Shape(x), [1]), [1]), **graphs), n.normal(16, 4))

    assert in_int8(build(make), normal(64, 1, 16)).result.int8_share == 1


@pytest.mark.parametrize(("axis", "over"), [(0, 100), (2, 8)], ids=["a large batch", "a larger picture"])
def test_a_target_that_goes_wrong_at_another_size_fails_the_goal(monkeypatch, axis, over):
    def faulty(runner, feeds, outputs=FileRunner.outputs):
        factor = 2 if feeds["x1"].shape[axis] > over else 1
        return {name: values * factor for name, values in outputs(runner, feeds).items()}

    model, x = build(lambda n: n.conv(n.input("batch", 3, "height", "width"), (3, 8))), normal(64, 3, 8, 8)
    sizes = in_int8(model, x, min_snr=20).result.other_sizes
    assert [size.input_shapes["x1"][2:] for size in sizes] == [(16, 16), (4, 4), (8, 8)] and sizes[2].input_shapes[
        "x1"
    ][0] > 1000
    monkeypatch.setattr(FileRunner, "outputs", faulty)
    with pytest.raises(AssertionError, match=r"at your data's size, but -?\d\.\d dB with `x1`"):
        in_int8(model, x, min_snr=20)
    assert "at your data's size" in in_int8(model, x).result.warnings[0]


def test_the_uncertainty_is_that_of_whichever_part_may_be_lowest():
    """The second output is a little better on most samples, and far worse on a few."""

    def make(n):
        x, weights = n.input("batch", 16), n.normal(16, 64)
        return [n.Sin(n.MatMul(x, weights)), n.Exp(n.MatMul(x, n.normal(16, 1, scale=0.6)))]

    model, misses = build(make), []
    for seed in range(4):
        made, fresh = in_int8(model, normal(64, 16, seed=seed)), {"x1": normal(2000, 16, seed=9)}
        lowest = min(map(snr, run(model, fresh), run(made.model, fresh)))
        misses.append(made.result.comparison.worst_snr_db - lowest - made.result.uncertainty_db)
    assert max(misses) < 0, misses


def test_a_missed_goal_blames_no_weight_that_is_in_float():
    def make(n):
        x = n.MatMul(n.Tanh(n.MatMul(n.input("batch", 64), n.normal(64, 64, scale=0.1))), n.normal(64, 8, scale=0.1))
        return n.MatMul(x, n.normal(8, 1) + n.normal(8, 4, scale=0.01))

    with pytest.raises(bnfold.RejectedError) as raised:
        bnfold.quantize(model := build(make), inputs=normal(64, 64), min_snr=90)
    result = raised.value.result
    in_float = {
        node.input[1]
        for node in model.graph.node
        if node.name in {layer.node for layer in result.high_precision_layers}
    }
    blamed = set(re.findall("`(.*?)`", result.message.partition("the noisiest")[2]))
    assert in_float and blamed and blamed.isdisjoint(in_float)


def test_the_warning_about_a_drops_interval_is_among_quantizes_own():
    model = build(lambda n: n.MatMul(n.input("batch", 16), n.normal(16, 4)))
    result = bnfold.quantize(model, inputs=normal(64, 16), metric=lambda *_: 1, max_drop=1)
    assert any("the drop may reach" in warning for warning in result.warnings)


def test_no_file_is_written_that_is_larger_and_has_no_integer_layer():
    def make(n, rows):
        return n.ConvTranspose(n.input("batch", rows, 4, 4), n.normal(rows, 2, 1, 1))

    with pytest.raises(bnfold.RejectedError, match="no layer would run in integers, and the file would be larger"):
        bnfold.quantize(build(lambda n: make(n, 2)), inputs=normal(64, 2, 4, 4))
    assert bnfold.quantize(build(lambda n: make(n, 256)), inputs=normal(64, 256, 4, 4)).ok


def test_plans_are_chosen_on_some_rows_of_a_huge_output_and_judged_on_all(monkeypatch):
    model, kept, measure = build(lambda n: n.conv(n.input("batch", 3, 16, 16), (3, 8))), [], steps.Measurer.figures
    monkeypatch.setattr(steps.Measurer, "figures", lambda *given: kept.append(given[0].references) or measure(*given))
    whole = in_int8(model, x := normal(64, 3, 16, 16), min_snr=10).result
    monkeypatch.setattr(steps, "_MOST_VALUES_IN_SEARCH", 512)
    thinned = in_int8(model, x, min_snr=10).result
    sizes = [next(iter(references[0].values.values())).size for references in (kept[0], kept[-1])]
    assert sizes[0] > 512 >= sizes[1] and thinned.comparison.outputs == whole.comparison.outputs
    assert thinned.trade_offs[0].snr_db == pytest.approx(whole.trade_offs[0].snr_db, abs=0.5)


@pytest.mark.parametrize("from_values", [True, False])
def test_a_layer_that_decides_a_size_stays_in_float(from_values):
    def make(n):
        x = n.input(1, 16)
        duration = n.MatMul(x, n.normal(16, 1), name="duration")
        frames = n.Cast(n.Ceil(n.Add(n.Mul(n.Abs(duration), 20.0), 1.0)), to=7) if from_values else n.Shape(duration)
        times = n.Cast(n.Range(0, n.ReduceSum(frames, keepdims=0), 1), to=1)
        return n.MatMul(n.Sin(n.Mul(n.Unsqueeze(times, [1]), x)), n.normal(16, 64))

    result = bnfold.quantize(build(make), inputs=normal(64, 16))
    reasons = {entry.node: entry.reason for entry in result.float_nodes}
    assert ("decides the size of the Range" in reasons.get("duration", "")) == from_values and result.int8_share > 0.9


def test_a_model_that_draws_random_numbers_gets_the_same_ones_in_every_run():
    def make(n):
        x = n.MatMul(n.input(1, 16), n.normal(16, 16))
        return n.MatMul(n.Add(x, n.Mul(n.RandomNormalLike(x), 4.0)), n.normal(16, 4))

    result = bnfold.quantize(model := build(make), inputs=(x := normal(64, 16)))
    assert result.int8_share == 1 and bnfold.compare(model, model, inputs=x, min_snr=100).ok
    assert not any(node.attribute for node in result.model.graph.node if node.op_type == "RandomNormalLike")
