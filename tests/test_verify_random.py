"""Verification on random graphs, both ways. Plain onnxruntime says which pairs really differ."""

import numpy as np
import pytest
from nets import constants, feeds, run
from pairs import anonymous, fused, in_float16, optimized, scaled, verified, with_old_names
from test_random_graphs import SIZE, random_case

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


def largest_difference(model, other):
    values = feeds(model)
    pairs = zip(run(model, values), run(other, values), strict=True)
    return max(np.abs(first - second).max() / np.abs(first).max() for first, second in pairs)


def faulty(model, seed):
    """With one slice of one float constant multiplied."""
    rng = np.random.default_rng(seed)
    floats = {name: values for name, values in constants(model).items() if values.dtype.kind == "f"}
    settings = {node.input[-1] for node in model.graph.node if node.op_type in ("Resize", "Upsample")}
    if not (names := sorted(floats.keys() - settings)):
        return model
    values = floats[name := names[rng.integers(len(names))]]
    index = (*[slice(None)] * (axis := rng.integers(values.ndim or 1)), rng.integers((values.shape or (1,))[axis]))
    factors = [1.05, 0, -1] + [1.002] * (values.dtype != np.float16)
    return scaled(model, name, index if values.ndim else (), rng.choice(factors))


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
