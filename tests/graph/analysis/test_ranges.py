"""The range analysis, against what onnxruntime really gives."""

import numpy as np
import pytest

from bnfold.graph.analysis.constants import Constants
from bnfold.graph.analysis.ranges import ValueRanges
from bnfold.graph.index import Index
from bnfold.graph.io.read import load
from tests.helpers.nets import Net, build, feeds, run
from tests.helpers.pairs import verified
from tests.helpers.random_graphs import SIZE, random_step


def bounded_step(n, x, pick):
    """An operator that the analysis has a rule for, in forms where the rule holds and forms where it must not."""
    pool = {"kernel_shape": [3, 3], "pads": [1] * 4}

    def computed_scalar():
        return n.ReduceMean(pick(), keepdims=0)

    def operand():
        return (
            pick() if n.rng.random() < 0.6 else n.normal(*[(), (SIZE, 1, 1), (SIZE,), (SIZE, SIZE)][n.rng.integers(4)])
        )

    def shrunk(padded):
        return n.Slice(padded, [0] * 4, [SIZE] * 4)

    unary = (
        "Abs Cos Erf Exp HardSigmoid LogSoftmax LpNormalization Relu Sigmoid Sin Softmax Softplus Softsign Sqrt Tanh"
    )
    steps = [
        *[lambda: getattr(n, n.rng.choice(unary.split()))(x)] * 4,
        *[lambda: n.Clip(x, *np.sort(n.normal(2)))] * 3,
        *[lambda: getattr(n, n.rng.choice(["Add", "Sub", "Mul", "Div"]))(x, operand())] * 5,
        *[lambda: getattr(n, n.rng.choice(["Max", "Min", "Sum"]))(x, operand(), operand())] * 2,
        *[lambda: n.conv(x), lambda: n.padded_conv(x, group=2)],
        lambda: n.Clip(x, computed_scalar(), 1.0),
        lambda: n.Clip(x, -1.0, computed_scalar()),
        lambda: n.Mul(x, x),
        lambda: n.Pow(x, float(n.rng.choice([2, 3]))),
        lambda: n.Where(n.Greater(x, pick()), x, operand()),
        lambda: n.Cast(n.Cast(x, to=6), to=1),
        lambda: n.Dropout(x, 0.5, np.array(n.rng.random() < 0.5)),
        lambda: shrunk(n.Pad(x, n.rng.integers(0, 2, 8), n.normal(), mode=str(n.rng.choice(["constant", "edge"])))),
        lambda: shrunk(n.Resize(x, "", [1.0, 1, 2, 2], mode=str(n.rng.choice(["linear", "cubic"])))),
        lambda: n.AveragePool(x, count_include_pad=int(n.rng.integers(2)), **pool),
        lambda: n.MaxPool(x, **pool),
        lambda: n.Transpose(x, perm=n.rng.permutation(4).tolist()),
    ]
    return steps[n.rng.integers(len(steps))]()


def bounds_of(model, names):
    index = Index(load(model))
    ranges = ValueRanges(index, Constants(index))
    return [ranges.of(index.root, name) for name in names]


def random_model(seed):
    n = Net(seed=seed)
    tensors = [n.input(*[SIZE] * 4)]

    def pick():
        return tensors[n.rng.integers(len(tensors))]

    for _ in range(12):
        tensors.append((bounded_step if n.rng.random() < 0.8 else random_step)(n, tensors[-1], pick))
    return n.model(*dict.fromkeys(tensors[1:]))


def test_real_values_stay_within_the_bounds():
    are_bounded = []
    for seed in range(250):
        model = random_model(seed)
        names = [value.name for value in model.graph.output]
        found = bounds_of(model, names)
        are_bounded += [np.isfinite(bound).all() for bound in found]
        for scale in (1, 10):
            inputs = {name: scale * value for name, value in feeds(model).items()}
            for name, values, (low, high) in zip(names, run(model, inputs, names), found, strict=True):
                if not np.isfinite(values).all():
                    break  # ONNX doesn't say what Max or Clip makes of a NaN
                slack = 1e-4 * (1 + np.abs(values))
                assert not ((values < low - slack) | (values > high + slack)).any(), (seed, name)
    assert np.mean(are_bounded) > 0.2


@pytest.mark.parametrize(
    ("before", "status"),
    [
        (lambda n, x: n.Max(n.Tanh(x), 0.0), "ok"),
        (lambda n, x: n.Max(n.Tanh(x), 0.0, x), "mismatch"),
        (lambda n, x: n.Clip(n.Tanh(x), 0.0), "ok"),
        (lambda n, x: n.Clip(n.Tanh(x), n.ReduceMean(x, keepdims=0)), "mismatch"),
        (lambda n, x: n.Neg(n.Neg(x)), "mismatch"),
    ],
)
def test_a_relu6_equals_a_relu_only_after_a_bound(before, status):
    def make(n, activation):
        return n.Identity(activation(n, before(n, n.input(2, 4, 4, 4))))

    relu, relu6 = (build(lambda n, top=top: make(n, lambda n, x: n.Clip(x, 0.0, top))) for top in (np.inf, 6.0))
    assert verified(relu, relu6).status == status
