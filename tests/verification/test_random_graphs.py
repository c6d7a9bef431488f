"""Verification on random graphs, both ways. Plain onnxruntime says which pairs really differ."""

import pytest

from tests.helpers.faults import faulty, largest_difference
from tests.helpers.pairs import anonymous, fused, in_float16, optimized, verified, with_old_names
from tests.helpers.random_graphs import SIZE, random_case

REWRITES = {
    "fused": lambda model, options: fused(model, **options),
    "without its names": lambda model, options: anonymous(fused(model, **options)),
    "under the old names": lambda model, options: with_old_names(model, fused(model, **options)),
    "in float16": lambda model, _: in_float16(model),
    "by onnxruntime": lambda model, _: optimized(model),
}
SEEDS = range(24)


def checked(model, other, seed):
    # Where the batch is free, these graphs still run at one size only.
    return verified(model, other, seed=seed, shape={"N": SIZE} if seed % 3 == 0 else {})


@pytest.mark.parametrize("rewrite", REWRITES)
def test_a_correct_rewrite_passes(rewrite):
    changes = 0
    for seed in SEEDS:
        model, options = random_case(seed)
        result = checked(model, REWRITES[rewrite](model, options), seed)
        assert result.ok, (seed, result.message)
        changes += len(result.changes)
    assert changes > len(SEEDS) / 2


@pytest.mark.parametrize("rewrite", REWRITES)
def test_a_fault_that_shows_in_onnxruntime_is_caught(rewrite):
    visible = 0
    for seed in SEEDS:
        model, options = random_case(seed)
        right = REWRITES[rewrite](model, options)
        wrong = faulty(right, seed)
        if largest_difference(model, wrong) > 1e-4 + 3 * largest_difference(model, right):
            visible += 1
            result = checked(model, wrong, seed)
            assert (result.status, bool(result.first_difference.witness)) == ("mismatch", True), seed
    assert visible > len(SEEDS) / 2
