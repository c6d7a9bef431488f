"""What a rule may ask about the model. A question without an answer raises the Refusal that says why."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from bnfold.fold.affine import Affine
from bnfold.fold.refusal import Refusal
from bnfold.model.constants import Constants, Variable
from bnfold.model.dtypes import FLOATS, Array
from bnfold.model.graph import Index, Node
from bnfold.model.inference import Shape
from bnfold.model.proto import NodeProto, label
from bnfold.model.tensors import Tensor


class View:
    def __init__(self, index: Index, *, freeze_initializers: bool, exclude: Sequence[str]) -> None:
        self.index = index
        self.constants = Constants(index, freeze_initializers)
        self.shapes = self.constants.shapes
        self.stored_maps: dict[Node, tuple[tuple[str, ...], Affine]] = {}
        self.excluded: set[Node] = set()
        self.unmatched_globs = list(exclude)
        for node in index.nodes() if exclude else ():
            protos = [node.proto, *(call.proto for call in (node.call.chain() if node.call else ()))]
            matched = [glob for glob in exclude if any(_matches(glob, proto) for proto in protos)]
            if matched or node.graph.owner in self.excluded:
                self.excluded.add(node)
                self.unmatched_globs = [glob for glob in self.unmatched_globs if glob not in matched]

    def require_editable(self, node: Node) -> None:
        if node in self.excluded:
            raise Refusal("neighbour-excluded", f"{node} is excluded")

    def is_constant(self, node: Node, position: int) -> bool:
        return isinstance(self.constants.get(node.graph, node.input(position)), Tensor)

    def constant(self, node: Node, position: int) -> Tensor:
        found = self.constants.get(node.graph, node.input(position))
        if isinstance(found, Variable):
            raise not_constant(found, node)
        return found

    def parameter(self, node: Node, position: int) -> Tensor:
        tensor = self.constant(node, position)
        if tensor.elem_type not in FLOATS or not tensor.size:
            raise Refusal("invalid-parameters", f"`{node.input(position)}`, of {node}, holds no floating-point values")
        return tensor

    def optional(self, node: Node, position: int) -> Array | None:
        return self.constant(node, position).array() if node.input(position) else None

    def listed(self, node: Node, name: str, position: int) -> list[int] | None:
        """Integers that older opsets give as an attribute, and newer ones as an input."""
        values = self.optional(node, position)
        listed: list[int] | None = node.attribute(name) if values is None else values.reshape(-1).tolist()
        return listed

    def rank(self, node: Node, name: str) -> int:
        rank = self.shapes.rank(node.graph, name)
        if rank is None:
            raise unknown_shape(name)
        return rank

    def shape(self, node: Node, name: str) -> Shape:
        shape = self.shapes.shape(node.graph, name)
        if shape is None:
            raise unknown_shape(name)
        return shape

    def dim(self, node: Node, name: str, axis: int) -> int:
        size = self.shapes.dim(node.graph, name, axis)
        if size is None:
            raise unknown_shape(name)
        return size


def unknown_shape(name: str) -> Refusal:
    return Refusal("unknown-shape", f"the shape of `{name}` is not known well enough to follow its channels")


def not_constant(variable: Variable, reader: Node) -> Refusal:
    subject = f"`{variable.name}`, which {reader} depends on,"
    if variable.cause == "overridable":
        return Refusal("overridable", f"{subject} is also a graph input, so a caller may override it")
    if variable.cause == "too-large":
        return Refusal("too-large", f"{subject} is too large to compute in advance")
    if variable.cause == "quantized":
        return Refusal("quantized", f"{subject} is quantized; fuse the float model first, then quantize")
    if variable.cause == "unreadable":
        return Refusal("not-constant", f"{subject} is sparse, malformed or of a type without arithmetic")
    return Refusal("not-constant", f"{subject} is not a constant")


def _matches(glob: str, node: NodeProto) -> bool:
    name = label(node)
    return name == glob or fnmatchcase(name, glob)
