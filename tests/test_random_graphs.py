"""Random graphs of every operator that takes part in a fold, judged by onnxruntime."""

import numpy as np
import pytest
from nets import Net, fold

import bnfold

SIZE = 4


def random_step(n, x, pick):
    """One more layer on `x`. Every tensor handed on is 4x4x4x4, so that a wrong axis raises no error."""
    rng, axis = n.rng, int(n.rng.integers(-4, 4))

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    def bn(tensor, channels=SIZE):
        no_shift = {"mean": 0, "beta": 0} if rng.random() < 0.15 else {}
        return n.bn(
            tensor, channels, gamma=n.positive(channels) * one_of(1, 1, rng.choice([-1, 1], channels)), **no_shift
        )

    def sometimes_bn(tensor, channels=SIZE):
        return bn(tensor, channels) if rng.random() < 0.6 else tensor

    def constant():
        return n.positive(*one_of((), (SIZE,), (SIZE, 1), (SIZE, 1, 1), (SIZE, 1, 1), (1, SIZE, 1, 1), (SIZE, 1, 1, 1)))

    def matrix(*shape):
        return n.normal(*(shape or (SIZE, SIZE)), scale=max(shape, default=SIZE) ** -0.5)

    def through(shape):
        return n.Reshape(sometimes_bn(n.Reshape(x, shape), shape[1]), [SIZE] * 4)

    def halved(tensor):
        return (
            n.conv(sometimes_bn(tensor, 8), (8, 4))
            if axis % 4 == 1
            else n.Slice(sometimes_bn(tensor), [2], [6], [axis])
        )

    pool = {"kernel_shape": [3, 3], "pads": [1] * 4}
    steps = [
        *[lambda: bn(x)] * 9,
        *[lambda: n.conv(x, bias=one_of(True, False), group=one_of(1, 2, 4))] * 5,
        *[lambda: n.padded_conv(x, group=one_of(1, 4))] * 2,
        *[lambda: one_of(n.Mul, n.Add, n.Sub, n.Div)(x, constant())] * 3,
        *[lambda: one_of(n.Add, n.Sub)(x, pick())] * 2,
        lambda: one_of(n.Mul, n.Add, n.Sub)(constant(), x),
        lambda: n.Sum(x, pick(), pick()),
        lambda: n.Add(n.Add(bn(n.padded_conv(x)), bn(n.conv(x, group=2))), one_of(bn, n.Identity)(x)),
        lambda: n.ConvTranspose(x, matrix(4, 2, 1, 1), group=2),
        lambda: n.ConvTranspose(x, matrix(4, 4, 3, 3), n.normal(4), pads=[1] * 4),
        lambda: n.MatMul(x, matrix()),
        lambda: n.MatMul(matrix(), x),
        lambda: n.Add(n.MatMul(x, matrix()), n.normal(SIZE)),
        lambda: n.Reshape(sometimes_bn(n.Gemm(n.Flatten(x), matrix(64, 64), transB=one_of(0, 1)), 64), [SIZE] * 4),
        lambda: n.Reshape(sometimes_bn(n.Gemm(n.Flatten(x, axis=3), matrix(), n.normal(4), beta=0.5)), n.Shape(x)),
        lambda: n.Transpose(x, perm=rng.permutation(4).tolist()),
        lambda: n.Transpose(x, perm=one_of([0, 2, 3, 1], [0, 3, 1, 2])),
        lambda: through(one_of([4, 4, 16], [16, 4, 4], [4, 16, 4], [4, 2, 2, 16], [64, 4], [2, 8, 16], [4, 64])),
        lambda: n.Squeeze(n.Identity(n.Unsqueeze(x, [axis])), [axis]),
        lambda: n.Dropout(x),
        lambda: n.Cast(n.Cast(x, to=11), to=1),
        lambda: n.MaxPool(x, **pool),
        lambda: n.AveragePool(x, count_include_pad=one_of(0, 1), **pool),
        lambda: n.Add(pick(), sometimes_bn(one_of(n.GlobalAveragePool, n.GlobalMaxPool)(x))),
        lambda: n.Add(pick(), n.ReduceMean(x, axes=[axis])),
        lambda: n.Resize(n.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2]), "", [1.0, 1, 2, 2], mode="linear"),
        lambda: n.conv(n.Pad(x, [0, 0, 1, 1] * 2, mode=one_of("edge", "constant")), kernel=(3, 3)),
        lambda: halved(n.Concat(x, pick(), axis=axis)),
        lambda: n.conv(sometimes_bn(n.Concat(x, pick(), axis=1), 8), (8, 4)),
        lambda: n.InstanceNormalization(x, n.positive(4), n.normal(4), epsilon=0.1),
        lambda: n.LayerNormalization(x, n.positive(4), *[n.normal(4)] * one_of(0, 1), epsilon=0.1),
        lambda: one_of(n.Relu, n.LeakyRelu, n.Tanh)(x),
        lambda: n.Clip(x, 0.0, 6.0),
    ]
    return one_of(*steps)()


def random_case(seed):
    n = Net(seed=seed)
    tensors = [n.input("N" if seed % 3 == 0 else SIZE, SIZE, SIZE, SIZE)]
    tensors[0] = n.Slice(tensors[0], [0], [SIZE], [0]) if seed % 3 == 0 else tensors[0]

    def pick():
        return tensors[max(0, len(tensors) - n.rng.geometric(0.35))]

    for _ in range(n.rng.integers(3, 14)):
        tensors.append(random_step(n, tensors[-1] if n.rng.random() < 0.8 else pick(), pick))
    read = {name for node in n.nodes for name in node.input}
    options = {
        "merge_branches": bool(seed % 2),
        "layer_norm": seed % 4 < 2,
        "target": ("onnx", "onnxruntime")[seed % 5 == 0],
    }
    if seed % 7 < 2:
        options["leftover"] = ("conv", "mul-add")[seed % 7]
    return n.model(*(name for name in tensors[1:] if name not in read)), options


@pytest.mark.parametrize("batch", range(8))
def test_random_graphs_keep_their_values(batch):
    kinds = set()
    for seed in range(60 * batch, 60 * batch + 60):
        model, options = random_case(seed)
        try:
            # Errors add up along the graph, and older runtimes compute a layer's variance less accurately.
            kinds |= {each.kind for each in fold(model, tolerance=1e-4, **options).folded}
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert kinds >= {"backward", "forward", "leftover"}


# In 1152, one input of a changed region is computed from a tensor inside it.
@pytest.mark.parametrize("seed", range(1148, 1156))
def test_verification_agrees(seed):
    model, options = random_case(seed)
    result = bnfold.fuse(model, shape={"N": SIZE} if seed % 3 == 0 else None, **options)
    assert not result.folded or np.max([each.error for each in result.verification.changes]) < 1e-5
