"""A lazy, size-limited evaluator for tensors that the graph computes from constants. It changes nothing."""

from collections.abc import Callable
from math import prod
from typing import Literal, NamedTuple

import numpy as np

from bnfold.model.dtypes import FLOAT, READABLE, Array, elem_type_of, numpy_type
from bnfold.model.graph import Graph, Index, Node
from bnfold.model.proto import TensorProto
from bnfold.model.shapes import Shapes
from bnfold.model.tensors import Recomputed, Tensor, Values

# In elements: the largest result, and the largest that may be made out of nothing, as Expand does.
MAX_RESULT, MAX_GENERATED = 1 << 26, 1 << 22
_MAX_KEPT_BYTES = 1 << 16
_MAX_RECOMPUTED_STEPS = 16


class Variable(NamedTuple):
    """Why a tensor has no constant value, and the tensor at fault."""

    cause: Literal["computed", "overridable", "too-large", "quantized", "unreadable"]
    name: str


class _TooLargeError(Exception):
    pass


class Constants:
    def __init__(self, index: Index, freeze_initializers: bool) -> None:
        self._model = index.model
        self._frozen = freeze_initializers or index.lists_initializers
        self._known: dict[tuple[Graph, str], Tensor | Variable] = {}
        self._steps: dict[Tensor, int] = {}
        self.shapes = Shapes(index, self._is_constant_initializer)

    def get(self, graph: Graph, name: str) -> Tensor | Variable:
        wanted = (graph.scope(name), name)
        pending = [wanted]
        while pending:
            key = pending[-1]
            graph, name = key
            node = graph.producers.get(name)
            if node is None:
                # Not remembered: reading a stored tensor is cheap, and a replaced one must be freed.
                return self._stored(graph, name)
            if key not in self._known:
                needed = [(graph.scope(each), each) for each in self._value_inputs(node)]
                if missing := [each for each in needed if each[1] in each[0].producers and each not in self._known]:
                    pending += missing
                    continue
                self._known[key] = self._computed(node, name)
            pending.pop()
        return self._known[wanted]

    def _is_constant_initializer(self, graph: Graph, name: str) -> bool:
        # A subgraph's inputs are fed by its owner, whatever the flags say.
        overridable = name in graph.inputs and (graph.owner is not None or not self._frozen)
        return not overridable and name not in graph.trained

    def _stored(self, graph: Graph, name: str) -> Tensor | Variable:
        if name in graph.added:
            return graph.added[name]
        if name not in graph.initializers:
            return Variable("unreadable" if name in graph.sparse else "computed", name)
        if not self._is_constant_initializer(graph, name):
            return Variable("computed" if graph.owner or name in graph.trained else "overridable", name)
        return self._model.tensor(graph.initializers[name]) or Variable("unreadable", name)

    def _value_inputs(self, node: Node) -> list[str]:
        if node.op not in _OPERATORS and node.op not in ("Identity", "CastLike", "Shape"):
            return []
        return [name for name in node.inputs[: 1 if node.op == "CastLike" else None] if name]

    def _computed(self, node: Node, name: str) -> Tensor | Variable:
        if node.op == "Constant":
            return self._literal(node) or Variable("unreadable", name)
        names = self._value_inputs(node)
        if not names:
            return Variable("quantized" if node.op == "DequantizeLinear" else "computed", name)
        found = {each: self.get(node.graph, each) for each in names}
        if variables := [each for each in found.values() if isinstance(each, Variable)]:
            return min(variables, key=lambda each: each.cause != "computed")
        inputs = [each if isinstance(each := found.get(name), Tensor) else None for name in node.inputs]
        if node.op == "Identity" and inputs[0]:
            return inputs[0]
        if node.op == "Shape" and inputs[0]:
            dims = inputs[0].shape[node.attribute("start", 0) : node.attribute("end")]
            return Values(np.array(dims, np.int64), TensorProto.INT64)
        try:
            return self._evaluated(node, inputs[:1] if node.op == "CastLike" else inputs)
        except _TooLargeError:
            return Variable("too-large", name)
        except (ValueError, TypeError, IndexError, KeyError, AttributeError, OverflowError):
            return Variable("unreadable", name)  # a malformed node: the runtime will say so

    def _literal(self, node: Node) -> Tensor | None:
        if (tensor := node.attribute("value")) is not None:
            return self._model.tensor(tensor)
        for kind, elem_type in (("float", FLOAT), ("int", TensorProto.INT64)):
            for name in (f"value_{kind}", f"value_{kind}s"):
                if (value := node.attribute(name)) is not None:
                    return Values(np.array(value, numpy_type(elem_type)), elem_type)
        return None

    def _evaluated(self, node: Node, inputs: list[Tensor | None]) -> Tensor:
        given = [each for each in inputs if each]
        steps = 1 + sum(self._steps.get(each, 0) for each in given)
        if sum(each.size for each in given) > MAX_RESULT or steps > _MAX_RECOMPUTED_STEPS:
            raise _TooLargeError
        if node.op == "ConstantOfShape":
            fill = node.attribute("value")
            inputs = [self._model.tensor(fill) if fill else Values(np.zeros((), np.float32), FLOAT), *inputs]
        cast = node.attribute("to") if node.op == "Cast" else None
        cast = self.shapes.elem_type(node.graph, node.inputs[1]) if node.op == "CastLike" else cast

        def compute() -> Array:
            arrays = [each and each.array() for each in inputs]
            with np.errstate(all="ignore"):
                result = np.asarray(_OPERATORS["Cast" if node.op == "CastLike" else node.op](node, *arrays))
                return result if cast is None else result.astype(numpy_type(cast))

        values = compute()
        _check_growth(values.shape, sum(each.size for each in given))
        if elem_type_of(values) not in READABLE:
            raise TypeError
        result = Values(values, elem_type_of(values), any(each.external for each in given))
        if values.nbytes <= _MAX_KEPT_BYTES:
            return Values(values.copy(), result.elem_type, result.external)
        recomputed = Recomputed(compute, result)
        self._steps[recomputed] = steps
        return recomputed


def _check_growth(shape: tuple[int, ...], input_elements: int) -> None:
    if prod(shape) > max(input_elements, MAX_GENERATED):
        raise _TooLargeError


def _binary(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def apply(_: Node, left: Array, right: Array) -> Array:
        _check_growth(np.broadcast_shapes(left.shape, right.shape), left.size + right.size)
        return np.asarray(function(left, right)).astype(left.dtype, copy=False)

    return apply


def _divide(left: Array, right: Array) -> Array:
    # ONNX rounds an integer quotient towards zero.
    return np.asarray((left - np.fmod(left, right)) // right if left.dtype.kind in "iu" else left / right)


def _expand(_: Node, values: Array, dims: Array) -> Array:
    _check_growth(tuple(dims.tolist()), values.size)
    return np.broadcast_to(values, np.broadcast_shapes(values.shape, tuple(dims.tolist())))


def _reshape(node: Node, values: Array, dims: Array) -> Array:
    copies = not node.attribute("allowzero")
    return values.reshape([values.shape[axis] if copies and not d else d for axis, d in enumerate(dims.tolist())])


def _axes(node: Node, axes: Array | None) -> tuple[int, ...] | None:
    listed = node.attribute("axes") if axes is None else axes.reshape(-1).tolist()
    return None if listed is None else tuple(listed)


def _gather(node: Node, values: Array, indices: Array) -> Array:
    axis = node.attribute("axis", 0)
    _check_growth((indices.size, values.size // max(1, values.shape[axis])), values.size)
    return np.asarray(np.take(values, indices, axis))


def _slice(node: Node, values: Array, *bounds: Array | None) -> Array:
    listed = [None if each is None else each.tolist() for each in bounds]
    starts, ends, axes, steps = (*(listed or map(node.attribute, ("starts", "ends", "axes"))), None, None)[:4]
    index = [slice(None)] * values.ndim
    for position, (start, end) in enumerate(zip(starts or (), ends or (), strict=True)):
        index[axes[position] if axes else position] = slice(start, end, steps[position] if steps else 1)
    return values[tuple(index)]


def _tile(_: Node, values: Array, repeats: Array) -> Array:
    _check_growth((values.size, *repeats.tolist()), values.size)
    return np.tile(values, repeats)


_OPERATORS: dict[str, Callable[..., Array]] = {
    "Abs": lambda _, x: np.abs(x),
    "Add": _binary(np.add),
    "Cast": lambda _, x: x,
    "Concat": lambda node, *parts: np.concatenate(parts, node.attribute("axis")),
    "ConstantOfShape": lambda node, fill, dims: _expand(node, fill.reshape(()), dims),
    "Div": _binary(_divide),
    "Exp": lambda _, x: np.exp(x),
    "Expand": _expand,
    "Flatten": lambda node, x: x.reshape(prod(x.shape[: node.attribute("axis", 1)]), -1),
    "Gather": _gather,
    "Max": _binary(np.maximum),
    "Min": _binary(np.minimum),
    "Mul": _binary(np.multiply),
    "Neg": lambda _, x: -x,
    "Pow": _binary(np.power),
    "Reciprocal": lambda _, x: np.reciprocal(x),
    "Reshape": _reshape,
    "Slice": _slice,
    "Sqrt": lambda _, x: np.sqrt(x),
    "Squeeze": lambda node, x, axes=None: np.squeeze(x, _axes(node, axes)),
    "Sub": _binary(np.subtract),
    "Tile": _tile,
    "Transpose": lambda node, x: np.transpose(x, node.attribute("perm")),
    "Unsqueeze": lambda node, x, axes=None: np.expand_dims(x, _axes(node, axes) or ()),
}
