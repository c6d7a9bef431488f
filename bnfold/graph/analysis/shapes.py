"""Finds the types and shapes of a model's tensors.

One quick pass finds the rank, type and channel count after the common layers, which is all that most folds need. onnx's
shape inference needs a copy of the graph, so it runs only when the quick pass has no answer.
"""

from collections.abc import Callable
from itertools import zip_longest
from typing import NamedTuple

from bnfold.graph.analysis.inference import free_dimensions, infer, trusted, weightless_copy
from bnfold.graph.analysis.operators import ARITHMETIC, CONVOLUTIONS, GLOBAL_POOLS, KEEPS_SHAPE, POOLS
from bnfold.graph.dtypes import FLOAT
from bnfold.graph.index import Graph, Index, Node
from bnfold.graph.signature import Dim, Shape, declared


class TensorInfo(NamedTuple):
    """A tensor's element type and shape. An unknown type is 0, and the shape is None if the rank is unknown."""

    elem_type: int = 0
    shape: Shape | None = None


# NumPy allows 64 axes, and an Affine needs one to stack its terms.
MAX_RANK = 32
_FIRST_OPSET_WITH_GEMM_OF_ANY_RANK = 29
_UNKNOWN = TensorInfo()
Rule = Callable[[Node, list[TensorInfo]], TensorInfo]


class Shapes:
    """Looks up a tensor's type, rank or dimensions, and runs shape inference the first time that it is needed."""

    def __init__(self, index: Index, is_constant_initializer: Callable[[Graph, str], bool]) -> None:
        self._index, self._is_constant_initializer = index, is_constant_initializer
        self._quick: dict[Graph, dict[str, TensorInfo]] = {}
        self._inferred: dict[Graph, dict[str, TensorInfo]] | None = None
        self._channels: dict[tuple[Graph, str], int] = {}
        self._free = free_dimensions(index.root.proto)
        self._sweep(index.root)

    def quick(self, graph: Graph, name: str) -> TensorInfo:
        """A tensor's type and shape, as far as they are known without shape inference."""
        graph = graph.scope(name)
        if name in graph.initializers:
            return TensorInfo(graph.initializers[name].data_type, tuple(graph.initializers[name].dims))
        if name in graph.added:
            return TensorInfo(graph.added[name].elem_type, graph.added[name].shape)
        return self._quick[graph].get(self._index.origins.get(name, name), _UNKNOWN)

    def elem_type(self, graph: Graph, name: str) -> int:
        return self.quick(graph, name).elem_type or self._infer(graph, name).elem_type

    def rank(self, graph: Graph, name: str) -> int | None:
        shape = self.quick(graph, name).shape
        shape = self._infer(graph, name).shape if shape is None else shape
        return None if shape is None or len(shape) > MAX_RANK else len(shape)

    def any_shape(self, graph: Graph, name: str) -> Shape | None:
        """A tensor's shape. Shape inference runs only if the quick pass left a size unknown."""
        shape = self.quick(graph, name).shape
        return shape if shape is not None and None not in shape else self.shape(graph, name)

    def dim(self, graph: Graph, name: str, axis: int) -> int | None:
        size = _size(self.quick(graph, name).shape, axis)
        return _size(self.shape(graph, name), axis) if size is None else size

    def shape(self, graph: Graph, name: str) -> Shape | None:
        """A tensor's shape, always using shape inference. Two dimensions with the same name are equal."""
        shape = _merged(self.quick(graph, name).shape, self._infer(graph, name).shape)
        channels = self._channels.get((graph.scope(name), self._index.origins.get(name, name)))
        if shape and len(shape) > 1 and channels and not isinstance(shape[1], int):
            return (shape[0], channels, *shape[2:])
        return shape

    def learn(self, node: Node, info: TensorInfo) -> None:
        """Record the type and shape of a node's output, where a rewrite has established them."""
        known = self.quick(node.graph, node.output)
        name = self._index.origins.get(node.output, node.output)
        self._quick[node.graph][name] = TensorInfo(info.elem_type, _merged(known.shape, info.shape))

    def _infer(self, graph: Graph, name: str) -> TensorInfo:
        if self._inferred is None:
            tables = infer(weightless_copy(self._index, self._is_constant_initializer))
            self._inferred = {
                owner: {name: TensorInfo(*info) for name, info in tables.get(str(number), {}).items()}
                for number, owner in enumerate(self._index.graphs)
            }
        return self._inferred[graph.scope(name)].get(self._index.origins.get(name, name), _UNKNOWN)

    def _sweep(self, graph: Graph) -> None:
        """Find the types and shapes that need no onnx shape inference, in one pass over a graph and its subgraphs."""
        table = self._quick[graph] = {}
        for value in (*graph.proto.value_info, *graph.proto.output, *graph.proto.input):
            elem_type, shape = declared(value) if value.name in graph.inputs else trusted(value, self._free)
            table[value.name] = TensorInfo(elem_type, shape and tuple(d if isinstance(d, int) else None for d in shape))
        for node in graph.nodes:
            for subgraph in node.subgraphs:
                self._sweep(subgraph)
            if node.op not in _RULES:
                continue
            wanted = node.inputs if node.op == "Concat" else (node.input(0), node.input(1))
            inputs = [self.quick(graph, name) for name in wanted]
            found = _RULES[node.op](node, inputs or [_UNKNOWN])
            stated = table.get(node.output, _UNKNOWN)
            table[node.output] = TensorInfo(found.elem_type or stated.elem_type, _merged(found.shape, stated.shape))
            self._learn_from_consumer(node, inputs, found)

    def _learn_from_consumer(self, node: Node, inputs: list[TensorInfo], found: TensorInfo) -> None:
        """Infer the rank and channel count of a layer's input from the layer's weights."""
        graph, data = node.graph, node.input(0)
        if node.op == "BatchNormalization" and (size := _size(inputs[1].shape, 0)):
            self._channels[graph, node.output] = size
        # A subgraph may run only when the tensor has that shape, so it proves nothing about an outer graph's tensor.
        if graph.scope(data) is not graph:
            return
        if (graph, node.output) in self._channels:
            self._channels[graph, data] = self._channels[graph, node.output]
        if node.op == "Conv" and (width := _size(inputs[1].shape, 1)):
            self._channels[graph, data] = width * node.attribute("group", 1)
        if node.op in ("Conv", "ConvTranspose", "Gemm") and inputs[0].shape is None and found.shape:
            self._quick[graph][data] = TensorInfo(found.elem_type, (None,) * len(found.shape))


def _size(shape: Shape | None, axis: int) -> int | None:
    return size if shape and axis < len(shape) and isinstance(size := shape[axis], int) else None


def _merged(first: Shape | None, second: Shape | None) -> Shape | None:
    """The first shape, with what it leaves unknown filled in from the second."""
    if first is None or second is None or len(first) != len(second):
        return second if first is None else first
    return tuple(b if a is None else a for a, b in zip(first, second, strict=True))


def _same(_: Node, inputs: list[TensorInfo]) -> TensorInfo:
    return inputs[0]


def _cast(node: Node, inputs: list[TensorInfo]) -> TensorInfo:
    elem_type = node.attribute("to") if node.op == "Cast" else inputs[1].elem_type
    return TensorInfo(elem_type if isinstance(elem_type, int) else 0, inputs[0].shape)


def _dequantize(node: Node, inputs: list[TensorInfo]) -> TensorInfo:
    return TensorInfo(node.attribute("output_dtype") or inputs[1].elem_type, inputs[0].shape)


def _constant(node: Node, _: list[TensorInfo]) -> TensorInfo:
    tensor = node.attribute("value")
    return TensorInfo(tensor.data_type, tuple(tensor.dims)) if hasattr(tensor, "dims") else _UNKNOWN


def _pool(_: Node, inputs: list[TensorInfo]) -> TensorInfo:
    elem_type, shape = inputs[0]
    return TensorInfo(elem_type, shape and (*shape[:2], *[None] * (len(shape) - 2)))


def _convolution(node: Node, inputs: list[TensorInfo]) -> TensorInfo:
    data, weights = inputs
    if not weights.shape or len(weights.shape) < 3:
        return TensorInfo(data.elem_type, data.shape and (None,) * len(data.shape))
    is_transposed = node.op == "ConvTranspose"
    channels = weights.shape[1 if is_transposed else 0]
    if is_transposed and isinstance(channels, int):
        channels *= node.attribute("group", 1)
    return TensorInfo(data.elem_type or weights.elem_type, (None, channels, *[None] * (len(weights.shape) - 2)))


def _gemm(node: Node, inputs: list[TensorInfo]) -> TensorInfo:
    data, weights = inputs
    columns = weights.shape[not node.attribute("transB")] if weights.shape and len(weights.shape) == 2 else None
    rank = 2 if node.graph.index.opset < _FIRST_OPSET_WITH_GEMM_OF_ANY_RANK else len(data.shape or ())
    return TensorInfo(data.elem_type or weights.elem_type, (*[None] * (rank - 1), columns) if rank else None)


def _matmul(_: Node, inputs: list[TensorInfo]) -> TensorInfo:
    left, right = inputs
    elem_type = left.elem_type or right.elem_type
    if not left.shape or not right.shape or min(len(left.shape), len(right.shape)) < 2:
        return TensorInfo(elem_type)
    batch = max(len(left.shape), len(right.shape)) - 2
    return TensorInfo(elem_type, (*[None] * batch, left.shape[-2], right.shape[-1]))


def _broadcast(_: Node, inputs: list[TensorInfo]) -> TensorInfo:
    left, right = inputs
    if left.shape is None or right.shape is None:
        return TensorInfo(left.elem_type or right.elem_type)
    pairs = zip_longest(left.shape[::-1], right.shape[::-1], fillvalue=1)
    dims: list[Dim] = [b if a == 1 or (a is None and b != 1) else a for a, b in pairs]
    return TensorInfo(left.elem_type or right.elem_type, tuple(dims[::-1]))


def _concat(node: Node, inputs: list[TensorInfo]) -> TensorInfo:
    shapes = [info.shape for info in inputs if info.shape]
    axis = node.attribute("axis", 1)
    if len({len(shape) for shape in shapes}) != 1 or not -len(shapes[0]) <= axis < len(shapes[0]):
        return TensorInfo(inputs[0].elem_type)
    sizes = [size for shape in shapes if isinstance(size := shape[axis], int)]
    dims = list(shapes[0])
    dims[axis] = sum(sizes) if len(sizes) == len(inputs) else None
    return TensorInfo(inputs[0].elem_type, tuple(dims))


def _transpose(node: Node, inputs: list[TensorInfo]) -> TensorInfo:
    elem_type, shape = inputs[0]
    order = node.attribute("perm")
    if order is None:
        return TensorInfo(elem_type, shape and shape[::-1])
    return TensorInfo(elem_type, tuple(shape[axis] if shape and 0 <= axis < len(shape) else None for axis in order))


def _reshape(node: Node, inputs: list[TensorInfo]) -> TensorInfo:
    rank = 2 if node.op == "Flatten" else (inputs[1].shape or (None,))[0]
    return TensorInfo(inputs[0].elem_type, (None,) * rank if isinstance(rank, int) and rank <= MAX_RANK else None)


_RULES: dict[str, Rule] = {
    **dict.fromkeys(KEEPS_SHAPE, _same),
    **dict.fromkeys(ARITHMETIC, _broadcast),
    **dict.fromkeys(POOLS | GLOBAL_POOLS, _pool),
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    **dict.fromkeys(("Reshape", "Flatten"), _reshape),
    "Concat": _concat,
    "Constant": _constant,
    "DequantizeLinear": _dequantize,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "RMSNormalization": lambda _, inputs: TensorInfo(inputs[1].elem_type, inputs[0].shape),
    "Transpose": _transpose,
    "ai.onnx.ml::Scaler": lambda _, inputs: TensorInfo(FLOAT, inputs[0].shape),
}
