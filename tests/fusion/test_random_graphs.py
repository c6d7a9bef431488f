"""Random graphs of every operator that takes part in a fold, judged by onnxruntime."""

from dataclasses import replace

import pytest

import bnfold
from bnfold.fusion.passes.failures import FailureCache
from bnfold.fusion.rules.pass_through import PASS_THROUGH
from bnfold.fusion.rules.targets import INPUT_SIDE, OUTPUT_SIDE
from bnfold.graph.analysis.operators import SCALER
from tests.helpers.nets import build, fold, operators
from tests.helpers.random_graphs import SIZE, random_case


def test_every_operator_of_every_table_is_in_the_random_graphs():
    found = {op_type for seed in range(8 * 60) for op_type in operators(random_case(seed)[0])}
    assert {name.rpartition("::")[2] for name in (*PASS_THROUGH, *INPUT_SIDE, *OUTPUT_SIDE, SCALER)} - found == set()


@pytest.mark.parametrize("batch", range(8))
def test_random_graphs_keep_their_values(batch):
    kinds = set()
    for seed in range(60 * batch, 60 * batch + 60):
        model, options = random_case(seed)
        try:
            # Errors add up along the graph, and older runtimes compute a layer's variance less accurately.
            kinds |= {folded.kind for folded in fold(model, tolerance=1e-4, **options).folded}
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert kinds >= {"backward", "forward", "leftover", "branches"}


@pytest.mark.parametrize("seed", range(1149, 1157))
def test_verification_agrees(seed):
    model, options = random_case(seed)
    result = bnfold.fuse(model, shape={"N": SIZE} if seed % 3 == 0 else None, **options)
    assert result.folded
    assert max(change.error for change in result.verification.changes) < 1e-5


def dense_block(n):
    tensors = [n.conv()]
    for width in range(4, 24, 4):
        joined = n.Concat(*tensors, axis=1)
        tensors.append(n.padded_conv(n.Relu(n.bn(joined, width)), channels=(width, 4)))
    return tensors[-1]


def test_the_cache_of_failures_changes_no_result(monkeypatch):
    cases = [(build(dense_block), {}), *map(random_case, range(300))]
    lookup, hits = FailureCache.lookup, []

    def counted(cache, place):
        if found := lookup(cache, place):
            hits.append(place[0] if isinstance(place, tuple) else "node")
        return found

    results = []
    for replacement in (counted, lambda *_: None):
        monkeypatch.setattr(FailureCache, "lookup", replacement)
        results.append([bnfold.fuse(model, verify=False, **options) for model, options in cases])
    assert set(hits) == {"backward", "forward", "node"}
    for number, (cached, uncached) in enumerate(zip(*results, strict=True)):
        # A node with several obstacles may be reported with any of them.
        assert [kept.node for kept in cached.kept] == [kept.node for kept in uncached.kept], number
        assert (cached.model, replace(cached, kept=())) == (uncached.model, replace(uncached, kept=())), number
