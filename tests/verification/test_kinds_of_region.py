"""Which regions count as affine or local, and so need fewer and smaller synthetic inputs."""

import numpy as np
import pytest

from bnfold.graph.io.read import load
from bnfold.measuring.pairing.diff import Diff
from bnfold.measuring.pairing.pairs import pair_by_name
from bnfold.verification.change_checker import ChangeChecker
from bnfold.verification.probes.boundary_inputs import Patch, boundary_of, is_affine, patch_for
from tests.helpers.nets import build, feeds
from tests.helpers.pairs import anonymous, fused, input_of, scaled, verified


def kind_of(make):
    """Of the region that `make(net, x, weights)` builds: whether it is affine, and whether a small image tests it."""

    def whole(n, other):
        x = n.input(1, 4, 16, 16)
        # Only the last name is the same in both models.
        n.prefix = "other/" * other
        make(n, x, n.const(n.normal(4, 4, 1, 1) + other))
        n.nodes[-1].output[0] = "y"
        return "y"

    protos = [build(lambda n, other=other: whole(n, other)) for other in (0, 1)]
    diff = Diff.of(*map(load, protos), pair_by_name(*protos))
    (change,) = diff.changes
    patch = patch_for(diff, change, boundary_of(diff, change), feeds(protos[0]), {})
    return is_affine(diff, change), patch is not None


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda n, x, w: n.Conv(x, w, n.Expand(n.CastLike(0.0, x), n.Shape(w, end=1))), (True, True)),
        (lambda n, x, w: n.Shape(n.Conv(x, w)), (True, False)),
        (lambda n, x, w: n.Mul(n.Conv(x, w), n.CastLike(x, np.float32(0))), (False, True)),
        (lambda n, x, w: n.Add(n.Conv(x, w), n.Expand(n.CastLike(1.0, x), n.Shape(x))), (False, False)),
        (lambda n, x, w: n.Add(n.Conv(x, w), n.RandomNormalLike(n.CastLike([1.0], x))), (False, False)),
        (lambda n, x, w: n.Add(n.Conv(x, w), n.Cast(n.Size(x), to=1)), (False, False)),
        (lambda n, x, w: n.Shape(n.NonZero(n.Conv(x, w))), (False, False)),
    ],
    ids=["dynamo's bias", "a shape", "cast data", "sized by data", "random", "a size as data", "a count of values"],
)
def test_kinds(make, expected):
    assert kind_of(make) == expected


def test_a_fault_that_no_real_value_shows_is_found_beside_dynamos_bias():
    def make(n):
        x = n.Relu(n.Conv(n.input(1, 4, 8, 8), n.normal(4, 4, 1, 1), np.float32([-1e3, 0, 0, 0])))
        weights = n.const(n.normal(4, 4, 3, 3))
        return n.bn(n.Conv(x, weights, n.Expand(n.CastLike(0.0, x), n.Shape(weights, end=1))))

    original = build(make)
    right = fused(original)
    wrong = scaled(right, input_of(right, "Conv", nth=1), np.s_[2, 0, 2, 2], 1.01)
    assert [verified(original, model, own_output=True).status for model in (right, wrong)] == ["ok", "mismatch"]


def dense_block(n, side=16, activation="Identity", **pool):
    """A transition's Conv and pool, whose result is joined with a tensor of its own resolution."""
    pooled = n.AveragePool(n.conv(n.input("N", 4, side, side)), kernel_shape=[2, 2], strides=[2, 2], **pool)
    joined = n.Concat(getattr(n, activation)(pooled), n.input("N", 4, side // 2, side // 2), axis=1)
    return n.bn(joined, 8)


def patch_of(original, other):
    protos = [original, anonymous(other)]
    diff = Diff.of(*map(load, protos), pair_by_name(*protos))
    (change,) = diff.changes
    return patch_for(diff, change, boundary_of(diff, change), feeds(original), {})


@pytest.mark.parametrize(
    ("both", "second", "expected"),
    [
        ({}, {}, Patch(4, 16)),
        ({}, {"ceil_mode": 1}, None),
        ({"side": 17}, {}, None),
        ({"activation": "Relu"}, {}, None),
    ],
    ids=["the same pool", "another rounding", "no exact ratio", "not affine"],
)
def test_leaves_of_two_resolutions(both, second, expected):
    models = [build(lambda n, settings=settings: dense_block(n, **settings)) for settings in (both, both | second)]
    assert patch_of(*models) == expected


def test_small_images_of_two_resolutions_find_a_fault_that_no_real_value_shows(monkeypatch):
    def make(n):
        x = n.Relu(n.Conv(n.input("N", 4, 16, 16), n.normal(4, 4, 1, 1), np.float32([-1e3, 0, 0, 0])))
        pooled = n.AveragePool(n.conv(x), kernel_shape=[2, 2], strides=[2, 2])
        grown = n.Tanh(n.conv(n.Relu(n.bn(n.Concat(pooled, axis=1)))))
        return n.Relu(n.bn(n.Concat(pooled, grown, axis=1), 8))

    runs, check = [], ChangeChecker.check
    monkeypatch.setattr(ChangeChecker, "check", lambda *arguments: runs.append(1) or check(*arguments))
    original = build(make)
    right = fused(original)
    assert verified(original, right, own_output=True).ok and len(runs) == 1
    wrong = scaled(right, input_of(right, "Conv", nth=1), np.s_[2, 0], 1.01)
    assert verified(original, wrong, own_output=True).status == "mismatch"
