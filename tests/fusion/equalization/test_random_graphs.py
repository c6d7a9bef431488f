"""Equalization on random graphs, judged by onnxruntime; and verification of what it makes, both ways."""

import numpy as np
import pytest

import bnfold
from tests.helpers.faults import faulty, largest_difference
from tests.helpers.nets import Net, assert_equivalent, operators
from tests.helpers.pairs import fused, verified
from tests.helpers.random_graphs import OPSETS, SIZE, random_step


def activation_step(n, x):
    def clip(tensor):
        return n.Clip(tensor, 0.0, 6.0) if n.opset > 10 else n.Clip(tensor, min=0.0, max=6.0)

    def uneven(tensor, **attributes):
        return n.bn(n.conv(tensor, **attributes), gamma=10 ** n.rng.uniform(-1.5, 0.5, SIZE))

    y = uneven(x, group=n.rng.choice([1, SIZE]))
    steps = [
        lambda: n.Relu(y),
        lambda: clip(y),
        lambda: clip(uneven(clip(y), group=SIZE)),
        lambda: n.Div(n.Mul(y, clip(n.Add(y, 3.0))), 6.0),
        lambda: n.Mul(y, n.Div(clip(n.Add(y, 3.0)), 6.0)),
        lambda: n.Mul(n.HardSigmoid(y), y),
        lambda: n.HardSwish(y) if n.opset > 13 else n.Mul(y, n.Sigmoid(y)),
        lambda: n.Mul(y, n.Sigmoid(n.conv(n.Relu(n.conv(n.GlobalAveragePool(y)))))),
    ]
    return steps[n.rng.integers(len(steps))]()


def random_case(seed):
    n = Net(seed=seed, opset=OPSETS[seed % 7], ir=10)
    tensors = [n.input(SIZE, SIZE, SIZE, SIZE)]

    def pick():
        return tensors[max(0, len(tensors) - n.rng.geometric(0.35))]

    for _ in range(n.rng.integers(3, 12)):
        x = tensors[-1] if n.rng.random() < 0.85 else pick()
        tensors.append(activation_step(n, x) if n.rng.random() < 0.4 else random_step(n, x, pick))
    read = {name for node in n.nodes for name in node.input}
    model = n.model(*(n.conv(name) for name in dict.fromkeys(tensors[1:]) if name not in read), value_info=seed % 4 < 2)
    if seed % 3 == 0:
        for node in model.graph.node:
            node.ClearField("name")
    return model, {"equalize_activations": bool(seed % 2), "target": ("onnx", "onnxruntime")[seed % 5 == 0]}


def check_values(seed):
    model, options = random_case(seed)
    result = bnfold.fuse(model, verify=False, equalize=True, **options)
    assert_equivalent(model, result.model, 2e-4)
    if options["target"] == "onnx":
        added = operators(result.model) - operators(fused(model))
        assert added.keys() <= ({"Min", "Div"} if options["equalize_activations"] else set())
        assert added.total() == result.equalization.nodes_added
    assert_equivalent(model, fused(result.model, equalize=True, **options), 2e-4)
    return result.equalization


def check_verdicts(seed):
    """Returns whether the planted fault was one that onnxruntime shows."""
    model, options = random_case(seed)
    right = fused(model, equalize=True, **options)
    result = verified(model, right, own_output=True)
    assert result.ok, result.message
    wrong = faulty(right, seed)
    if is_visible := largest_difference(model, wrong) > 1e-4 + 3 * largest_difference(model, right):
        assert verified(model, wrong).status == "mismatch"
    return is_visible


@pytest.mark.parametrize("seeds", [range(40), range(40, 80)], ids=str)
def test_random_graphs_keep_their_values(seeds):
    found = [check_values(seed) for seed in seeds]
    assert np.mean([equalization.layers > 0 for equalization in found]) > 0.7
    assert any(equalization.nodes_added for equalization in found)


def test_they_verify_and_a_fault_in_them_is_caught():
    assert np.mean([check_verdicts(seed) for seed in range(30)]) > 0.5
