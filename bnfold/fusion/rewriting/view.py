"""Answers the folding rules' questions about a model, and raises CannotFold where the answer is not known."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cached_property

from bnfold.errors import UsageError
from bnfold.fusion.rewriting.affine import Affine
from bnfold.fusion.rewriting.reasons import CannotFold, Code
from bnfold.graph.analysis.constants import Constants, Variable
from bnfold.graph.analysis.operators import SHAPE_INPUTS
from bnfold.graph.analysis.sizes import known_sizes
from bnfold.graph.dtypes import FLOATS, Array
from bnfold.graph.index import Graph, Index, Node, Use
from bnfold.graph.model import Model
from bnfold.graph.proto import label
from bnfold.graph.signature import Shape
from bnfold.graph.tensors import Tensor
from bnfold.wording import command_line, listed

# The rules were checked against the operators' definitions in these opsets.
FIRST_OPSET, LAST_OPSET = 7, 29
_LAST_ML_OPSET = 5


class View:
    """A model as the folding rules see it: its graphs, constants and shapes, and the nodes that --exclude protects."""

    def __init__(self, index: Index, exclude: Sequence[str]) -> None:
        self.index = index
        self.constants = Constants(index)
        self.shapes = self.constants.shapes
        self.stored_transforms: dict[Node, tuple[tuple[str, ...], Affine]] = {}
        # For each layer that was merged with its activation, that activation's name.
        self.merged_activations: dict[Node, str | None] = {}
        imports = index.model.proto.opset_import
        self._ml_opset = max((opset.version for opset in imports if opset.domain == "ai.onnx.ml"), default=0)
        self.excluded: set[Node] = set()
        if exclude:
            for node in index.nodes():
                if node.graph.owner in self.excluded or any(_matches(glob, node) for glob in exclude):
                    self.excluded.add(node)

    @property
    def is_too_old(self) -> bool:
        return self.index.opset < FIRST_OPSET

    def require_known_opsets(self) -> None:
        """Refuse a model whose opsets are outside those that the rules were checked against."""
        if self.is_too_old:
            raise CannotFold(
                "old-opset", f"opset {self.index.opset} is too old; convert the model to {FIRST_OPSET} or later"
            )
        if self.index.opset > LAST_OPSET or self._ml_opset > _LAST_ML_OPSET:
            hint = f"upgrade bnfold, or export with opset {LAST_OPSET} or lower"
            raise CannotFold(
                "new-opset", f"its opset is newer than bnfold knows, and may define operators differently; {hint}"
            )

    @cached_property
    def quantization_hint(self) -> str:
        """The advice to give when quantization blocks a fold.

        A QuantizeLinear on constant weights indicates quantization-aware training, so the advice is then on how to
        train. Otherwise it is to fuse before quantizing.
        """
        if any(node.op == "QuantizeLinear" and self.is_constant(node, 0) for node in self.index.nodes()):
            return "train with the layer and its normalization as one module, and with weights quantized per channel"
        return "fuse the float model first, then quantize"

    def require_editable(self, node: Node) -> None:
        if node in self.excluded:
            raise CannotFold("neighbour-excluded", f"{node} is excluded", node)

    def require_free_name(self, graph: Graph, name: str) -> None:
        """Refuse if a subgraph defines a tensor called `name`.

        A fold may move the name to a node earlier in the graph, where the subgraph would see it. ONNX forbids that.
        """
        if name in graph.names_in_subgraphs:
            raise CannotFold("subgraph", f"a subgraph also defines a tensor called `{name}`")

    def value_uses(self, graph: Graph, name: str) -> list[Use]:
        """The consumers that read a tensor's values, and not just its shape. Raises if any of them can't be edited."""
        if name in graph.pinned:
            raise CannotFold("graph-output", f"`{name}` is an output of the graph", name)
        uses = graph.uses(name)
        for node, _ in uses:
            if node.graph is not graph:
                raise CannotFold("subgraph", f"{node}, in a subgraph, reads `{name}`", node)
            self.require_editable(node)
        return [(node, position) for node, position in uses if (node.op, position) not in SHAPE_INPUTS]

    def is_constant(self, node: Node, position: int) -> bool:
        return isinstance(self.constants.get(node.graph, node.input(position)), Tensor)

    def is_constant_result(self, node: Node) -> bool:
        return isinstance(self.constants.get(node.graph, node.output), Tensor)

    def constant(self, node: Node, position: int) -> Tensor:
        found = self.constants.get(node.graph, node.input(position))
        if isinstance(found, Variable):
            raise not_constant(self, found, node)
        return found

    def parameter(self, node: Node, position: int) -> Tensor:
        """A node's input, which must be a constant, floating-point and not empty."""
        tensor = self.constant(node, position)
        if tensor.elem_type not in FLOATS or not tensor.size:
            raise CannotFold(
                "invalid-parameters", f"`{node.input(position)}`, of {node}, holds no floating-point values", node
            )
        return tensor

    def optional(self, node: Node, position: int) -> Array | None:
        """The values of an optional constant input, or None if the input is absent."""
        return self.constant(node, position).array() if node.input(position) else None

    def sizes(self, node: Node, position: int) -> Array | None:
        """The values of an integer input that is constant or computed from known dimensions, or else None."""
        return known_sizes(self.constants, node.graph, node.input(position))

    def listed(self, node: Node, name: str, position: int) -> list[int] | None:
        """A list of integers, such as `axes`, that is an attribute in older opsets and an input in newer ones."""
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


def unknown_shape(name: str) -> CannotFold:
    return CannotFold("unknown-shape", f"the shape of `{name}` is not known well enough to follow its channels", name)


def not_constant(view: View, variable: Variable, consumer: Node) -> CannotFold:
    """Build the CannotFold error for an input of `consumer` that should be constant. `variable` says why it isn't."""
    code: Code
    match variable.cause:
        case "overridable":
            code, fact = "overridable", "is also a graph input, so a caller may override it"
        case "too-large":
            code, fact = "too-large", "is too large to compute in advance"
        case "quantized":
            code = "quantized"
            fact = f"is quantized; {view.quantization_hint}"
        case "unreadable":
            code, fact = "not-constant", "is sparse, malformed or of an unsupported type"
        case "computed":
            code, fact = "not-constant", "is not a constant"
    return CannotFold(code, f"`{variable.name}`, which {consumer} depends on, {fact}", consumer, variable.name)


def require_matches(flag: str, globs: Sequence[str], models: Iterable[Model]) -> None:
    """Raise UsageError if a pattern matches no node in any of the models.

    Such a pattern is probably a typo, which would leave the intended node unprotected.
    """
    if not globs:
        return
    unmatched = list(globs)
    for model in models:
        nodes = list(Index(model).nodes())
        if not (unmatched := [glob for glob in unmatched if not any(_matches(glob, node) for node in nodes)]):
            return
    if unmatched:
        hint = f"give a node's name, which `bnfold inspect -v` shows, or a pattern such as {command_line(['*head*'])}"
        raise UsageError(f"{flag} {listed(map(repr, unmatched))} matches no node; {hint}")


def _matches(glob: str, node: Node) -> bool:
    """Whether a pattern matches the node's name, or the name of a function call that contains the node."""
    names = [node.label]
    if node.call:
        names += [label(call.proto) for call in node.call.chain()]
    return any(matches(glob, name) for name in names)


def matches(glob: str, name: str) -> bool:
    return name == glob or fnmatchcase(name, glob)
