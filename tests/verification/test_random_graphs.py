"""Verification on random graphs, both ways. Plain onnxruntime says which pairs really differ."""

import numpy as np
import pytest

from tests.helpers.faults import faulty, largest_difference
from tests.helpers.nets import build, constants
from tests.helpers.pairs import anonymous, fused, in_float16, optimized, verified, with_old_names, without_any_name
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


def test_a_tensor_of_zeros_under_its_old_name_is_no_fault():
    def make(n):
        x = n.conv()
        return n.bn(n.Add(n.Mul(n.Sub(x, x), n.positive(4, 1, 1)), n.conv(x)))

    for model, seed in ((build(make), 1), (random_case(1167)[0], 1167)):
        assert checked(model, with_old_names(model, fused(model, merge_branches=True)), seed).ok


def nodes_that_may_be_named(model, wrong):
    """The readers of the faulty constant, or the layer whose results they finish, such as a MatMul with its Add."""
    before, after = constants(model), constants(wrong)
    names = {name for name in before if not np.array_equal(before[name], after[name], equal_nan=True)}
    producers = {name: node for node in model.graph.node for name in node.output}
    for node in model.graph.node:
        if all(name in names or name in before for name in node.input) and names.intersection(node.input):
            names.update(node.output)
    readers = [node for node in model.graph.node if names.intersection(node.input)]
    neighbours = [producers[node.input[0]] for node in readers if node.op_type == "Add" and node.input[0] in producers]
    return {node.name for node in (*readers, *neighbours)}


def test_a_fault_is_located_though_every_name_changed():
    located, visible = [], 0
    for seed in range(60):
        model = random_case(seed)[0]
        right = without_any_name(model)
        wrong = faulty(right, seed)
        if largest_difference(model, wrong) > 1e-4:
            visible += 1
            found = checked(model, wrong, seed).first_difference
            if found.node in nodes_that_may_be_named(right, wrong) and found.node == f"other/{found.original_node}":
                located.append(seed)
            else:
                print(seed, found.node, found.original_node, found.note, nodes_that_may_be_named(right, wrong))
    assert len(located) == visible > 30


def test_an_equalized_model_passes_with_and_without_its_suffixes():
    # In 136 and 997, neighbouring tensors are copies of each other. In 703, a rescaled channel is never read.
    for seed in (*SEEDS, 136, 703, 997):
        model = random_case(seed)[0]
        for other in (equalized := fused(model, equalize=True), anonymous(equalized)):
            result = checked(model, other, seed)
            assert result.ok, (seed, result.message)
