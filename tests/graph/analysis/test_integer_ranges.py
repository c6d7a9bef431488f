"""The range analysis of integers, against what onnxruntime really gives."""

import numpy as np
import pytest

from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.analysis.facts import ModelFacts
from bnfold.graph.io.read import load
from tests.helpers.nets import build, run

INT64 = np.iinfo(np.int64).min, np.iinfo(np.int64).max
INTEGERS = np.concatenate([np.arange(-300, 300), INT64])


def best(n, scores):
    return n.ArgMax(scores, axis=1)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda n, _, scores: best(n, scores), (0, 9)),
        (lambda n, _, scores: n.TopK(scores, [3], outputs=2)[1], (0, 9)),
        (lambda n, _, scores: n.Div(n.Add(best(n, scores), 1), 4), (0, 2)),
        (lambda n, _, scores: n.Cast(n.Greater(scores, 0.0), to=7), (0, 1)),
        (lambda n, x, _: n.Mod(x, 7), (0, 6)),
        (lambda n, x, _: n.Mod(x, 7, fmod=1), (-6, 6)),
        (lambda n, x, _: n.Cast(n.Clip(x, 3, 200), to=2), (3, 200)),
        # These wrap around.
        (lambda n, x, _: n.Cast(n.Clip(x, 3, 300), to=2), (0, 255)),
        (lambda n, x, _: n.Mul(n.Max(x, 0), 3), INT64),
    ],
)
def test_the_bounds_are_tight_and_hold(make, expected):
    model = build(lambda n: make(n, n.input("N", dtype=np.int64), n.input(10, 10)))
    loaded = load(model)
    low, high = ModelFacts(loaded).tight_bounds(Dataflow.of(loaded), model.graph.output[0].name)
    values = run(model, {"x1": INTEGERS, "x2": np.eye(10, dtype=np.float32)})[0]
    assert (low, high) == tuple(map(float, expected))
    assert expected[0] <= values.min() and values.max() <= expected[1]
