"""Random graphs of every operator that takes part in a fold."""

from tests.helpers.nets import Net

SIZE = 4
# Upsample is gone from opset 10 on, and the last two normalizations came in 21 and 23.
OPSETS = (17, 17, 17, 17, 23, 23, 9)


def random_step(n, x, pick):
    """Adds one random layer to `x`. Every result is 4x4x4x4, so that a fold along the wrong axis raises no error."""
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

    def sliced(tensor, start, end, along, step=1):
        if n.opset < 10:
            return n.Slice(tensor, starts=[start], ends=[end], axes=[along])
        return n.Slice(tensor, [start], [end], [along], [step])

    def with_axes(op_type, tensor, axes, first_input_opset):
        add = getattr(n, op_type)
        return add(tensor, axes) if n.opset >= first_input_opset else add(tensor, axes=[at % 4 for at in axes])

    def halved(tensor):
        return (
            n.conv(sometimes_bn(tensor, 8), (8, 4)) if axis % 4 == 1 else sliced(sometimes_bn(tensor), 2, 6, axis % 4)
        )

    def decomposed(tensor):
        shape = one_of(*[(SIZE, 1, 1)] * 3, (1, SIZE, 1, 1), (SIZE,))
        for op_type in one_of(
            ("Mul", "Add"), ("Mul", "Add"), ("Sub", "Div"), ("Sub", "Div", "Mul", "Add"), ("Add", "Mul", "Mul")
        ):
            tensor = getattr(n, op_type)(tensor, n.positive(*shape) * one_of(1, 1, -1))
        return tensor

    def normalized(tensor, channels=SIZE):
        return decomposed(tensor) if channels == SIZE and rng.random() < 0.3 else sometimes_bn(tensor, channels)

    def parted():
        along = one_of(1, 1, axis % 4)
        if rng.random() < 0.5:
            parts = n.Split(x, axis=along, outputs=2, **{"num_outputs": 2} if n.opset > 17 else {})
        else:
            parts = [sliced(x, 0, 2, along), sliced(x, -2, 9, along)]
        width = 2 if along == 1 else SIZE
        ends = [one_of(lambda t: n.conv(t, (width, width)), n.Tanh, n.Identity)(sometimes_bn(t, width)) for t in parts]
        return n.Concat(*ends[:: one_of(1, -1)], axis=along)

    def shuffled():
        modes = [{"mode": one_of("DCR", "CRD")}] if n.opset > 10 else [{}]
        if rng.random() < 0.5:
            return n.DepthToSpace(sometimes_bn(n.SpaceToDepth(x, blocksize=2), 16), blocksize=2, **modes[0])
        wide = sometimes_bn(n.DepthToSpace(n.conv(x, (4, 16)), blocksize=2, **modes[0]))
        return n.conv(n.SpaceToDepth(one_of(n.Identity, lambda t: bn(n.Tanh(t)))(wide), blocksize=2), (16, 4))

    def recurrent():
        op_type, gates = one_of(("RNN", 1), ("GRU", 3), ("LSTM", 4))
        weights = [n.normal(2, gates * 2, size, scale=0.5) for size in (SIZE, 2)] + [n.normal(2, gates * 4)] * one_of(
            0, 1
        )
        steps = n.Reshape(n.Transpose(x, perm=[0, 2, 3, 1]), [16, 4, 4])
        return n.Reshape(getattr(n, op_type)(steps, *weights, hidden_size=2, direction="bidirectional"), [SIZE] * 4)

    def tabular():
        ml, table = {"domain": "ai.onnx.ml"}, n.Reshape(x, [64, 4])
        table = n.Scaler(table, offset=n.normal(4).tolist(), scale=n.positive(4).tolist(), **ml)
        model = {"coefficients": matrix().ravel().tolist(), "intercepts": n.normal(4).tolist(), **ml}
        if rng.random() < 0.5:
            return n.Reshape(n.LinearRegressor(table, targets=4, **model), [SIZE] * 4)
        return n.Reshape(n.LinearClassifier(table, classlabels_ints=range(4), outputs=2, **model)[1], [SIZE] * 4)

    def mixed(depth=3):
        """A tree of sums and maps, over branches of `x` and of another tensor."""
        if not depth or rng.random() < 0.25:
            return one_of(n.conv, n.padded_conv, lambda t: n.padded_conv(t, group=4), lambda t: t)(
                one_of(x, x, x, pick())
            )
        return one_of(
            *[lambda: one_of(n.Add, n.Sub)(mixed(depth - 1), mixed(depth - 1))] * 3,
            lambda: n.Sum(mixed(depth - 1), mixed(depth - 1), mixed(0)),
            lambda: n.Mul(constant(), mixed(depth - 1)),
            lambda: normalized(mixed(depth - 1)),
        )()

    pool = {"kernel_shape": [3, 3], "pads": [1] * 4}
    halve = {"kernel_shape": [2, 2], "strides": [2, 2]}
    steps = [
        *[lambda: bn(x)] * 12,
        *[lambda: decomposed(x)] * 5,
        *[lambda: n.conv(x, bias=one_of(True, False), group=one_of(1, 2, 4))] * 7,
        *[lambda: n.padded_conv(x, group=one_of(1, 4))] * 2,
        *[lambda: one_of(n.Mul, n.Add, n.Sub, n.Div)(x, constant())] * 3,
        *[lambda: n.Add(x, pick()), lambda: n.Sub(x, n.conv(pick()))],
        *[lambda: n.Add(mixed(), n.conv(x)), parted] * 2,
        shuffled,
        recurrent,
        tabular,
        lambda: one_of(n.Mul, n.Add, n.Sub)(constant(), x),
        lambda: n.Sum(x, pick(), pick()),
        lambda: n.Add(n.Add(bn(n.padded_conv(x)), bn(n.conv(x, group=2))), one_of(bn, n.Identity)(x)),
        lambda: n.ConvTranspose(x, matrix(4, 2, 1, 1), group=2),
        lambda: n.ConvTranspose(x, matrix(4, 4, 3, 3), n.normal(4), pads=[1] * 4),
        lambda: n.MatMul(x, matrix()),
        lambda: n.MatMul(matrix(), x),
        lambda: n.Add(n.MatMul(x, matrix()), n.normal(SIZE)),
        lambda: n.Reshape(sometimes_bn(n.Gemm(n.Flatten(x), matrix(64, 64), 0.0, transB=one_of(0, 1)), 64), [SIZE] * 4),
        lambda: n.Reshape(sometimes_bn(n.Gemm(n.Flatten(x, axis=3), matrix(), n.normal(4), beta=0.5)), n.Shape(x)),
        lambda: n.Reshape(n.Gemm(sometimes_bn(n.Reshape(x, [16, 16]), 16), matrix(16, 16), 0.0, transA=1), [SIZE] * 4),
        lambda: n.Transpose(x, perm=rng.permutation(4).tolist()),
        lambda: n.Transpose(x, perm=one_of([0, 2, 3, 1], [0, 3, 1, 2])),
        lambda: through(one_of([4, 4, 16], [16, 4, 4], [4, 16, 4], [4, 2, 2, 16], [64, 4], [2, 8, 16], [4, 64])),
        lambda: with_axes("Squeeze", n.Identity(with_axes("Unsqueeze", x, [axis], 13)), [axis], 13),
        lambda: n.Gather(x, one_of(rng.permutation(4), rng.integers(-4, 4, 4)), axis=one_of(1, axis % 4)),
        lambda: n.Dropout(x),
        lambda: n.Cast(n.Cast(x, to=11), to=1),
        lambda: n.MaxPool(x, **pool),
        lambda: n.AveragePool(x, count_include_pad=one_of(0, 1), **pool),
        lambda: n.Add(pick(), sometimes_bn(one_of(n.GlobalAveragePool, n.GlobalMaxPool)(x))),
        lambda: n.Add(pick(), with_axes(one_of("ReduceMean", "ReduceMax", "ReduceMin"), x, [axis], 18)),
        lambda: n.Add(pick(), bn(with_axes(one_of("ReduceMean", "ReduceMax", "ReduceMin"), n.conv(x), [2], 18))),
        lambda: halved(n.Concat(x, pick(), axis=axis % 4)),
        lambda: n.conv(sometimes_bn(n.Concat(x, pick(), axis=1), 8), (8, 4)),
        lambda: n.InstanceNormalization(x, n.positive(4), n.normal(4), epsilon=0.1),
        lambda: one_of(n.Relu, n.LeakyRelu, n.Tanh, lambda t: n.PRelu(t, constant()))(x),
    ]
    if n.opset < 10:
        return one_of(*steps, *[lambda: n.Upsample(n.AveragePool(x, **halve), [1.0, 1, 2, 2])] * 4)()
    steps += [
        lambda: sliced(x, one_of(-1, 9), -9, axis, step=-1),
        lambda: n.CastLike(n.Cast(x, to=11), pick()),
        lambda: n.Resize(n.AveragePool(x, **halve), "", [1.0, 1, 2, 2], mode="linear"),
        lambda: n.conv(n.Pad(x, [0, 0, 1, 1] * 2, mode=one_of("edge", "constant")), kernel=(3, 3)),
        lambda: n.LayerNormalization(x, n.positive(4), *[n.normal(4)] * one_of(0, 1), epsilon=0.1),
        lambda: n.Clip(x, 0.0, 6.0),
    ]
    newest = [
        lambda: n.GroupNormalization(x, n.positive(4), n.normal(4), num_groups=2, epsilon=0.1),
        lambda: n.RMSNormalization(x, n.positive(4), epsilon=0.1),
    ]
    return one_of(*steps, *newest * 2 * (n.opset > 22))()


def random_case(seed):
    """Returns a random model, and the options to fuse it with."""
    n = Net(seed=seed, opset=OPSETS[seed // 7 % 7 if seed % 3 else 0], ir=10)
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
    outputs = [name for name in dict.fromkeys(tensors[1:]) if name not in read]
    return n.model(*outputs, value_info=seed % 2 == 0), options
