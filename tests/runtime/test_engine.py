"""Which sessions an engine keeps open."""

import numpy as np
import pytest

from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.io.read import load
from bnfold.graph.precision import Precision
from bnfold.runtime import engine
from tests.helpers.nets import build

LAYER_BYTES = 4 * 256 * 256


def four_layers(n):
    x = n.input(1, 256)
    for seed in range(4):
        x = n.MatMul(x, np.random.default_rng(seed).normal(size=(256, 256)).astype(np.float32))
    return x


@pytest.mark.parametrize(("most_weight_bytes", "reopened"), [(4 * LAYER_BYTES, 0), (LAYER_BYTES, 4)])
def test_sessions_are_kept_only_while_their_weights_are_within_the_limit(monkeypatch, most_weight_bytes, reopened):
    opened, session = [], engine.Session
    monkeypatch.setattr(engine, "Session", lambda *arguments: opened.append(None) or session(*arguments))
    flow, running = Dataflow.of(load(build(four_layers))), engine.Engine((), loop_seconds=1)
    running.most_sessions, running.most_weight_bytes = 8, most_weight_bytes
    for step in 2 * list(flow.steps):
        running.evaluate(flow, [step], step.outputs, {step.reads[0]: np.ones((1, 256), np.float32)}, Precision())
    assert len(opened) == 4 + reopened
