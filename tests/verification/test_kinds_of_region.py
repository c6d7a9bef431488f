"""Which regions count as affine or local, and so need fewer and smaller synthetic inputs."""

import numpy as np
import pytest

from bnfold.graph.io.read import load
from bnfold.measuring.pairing.diff import Diff
from bnfold.measuring.pairing.pairs import pair_by_name
from bnfold.verification.probes.boundary_inputs import boundary_of, is_affine, patch_side
from tests.helpers.nets import build, feeds
from tests.helpers.pairs import fused, input_of, scaled, verified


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
    side = patch_side(diff, change, boundary_of(diff, change), feeds(protos[0]), {})
    return is_affine(diff, change), side is not None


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
