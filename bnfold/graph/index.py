"""An editable index over a model's graphs. Edits stay in the index until `commit` writes them to the proto."""

from collections.abc import Iterator
from functools import cached_property
from itertools import count
from operator import attrgetter
from typing import Any

from bnfold.errors import InputError
from bnfold.graph.functions import Call, Functions
from bnfold.graph.model import Model
from bnfold.graph.order import given_names, in_order
from bnfold.graph.proto import (
    FunctionProto,
    GraphProto,
    NodeProto,
    TensorProto,
    attribute,
    label,
    operator,
    set_tensors,
    standard_opset,
    subgraphs,
    text,
)
from bnfold.graph.tensors import Tensor

# A node, and the position of the input by which it reads a tensor.
Use = tuple["Node", int]


class Node:
    """An editable node.

    `position` is its sort key within the graph. It is a tuple, so that a new node can be placed between two others
    without renumbering them.
    """

    __slots__ = ("call", "changed", "graph", "inputs", "op", "outputs", "position", "proto", "removed", "subgraphs")

    def __init__(self, proto: NodeProto, graph: "Graph", position: tuple[int, ...], call: Call | None) -> None:
        self.proto = proto
        self.graph = graph
        self.position = position
        self.call = call
        self.op = operator(proto)
        self.inputs, self.outputs = proto.input[:], proto.output[:]
        self.subgraphs: list[Graph] = []
        self.changed = self.removed = False

    def __lt__(self, other: "Node") -> bool:
        return self.position < other.position

    def __str__(self) -> str:
        return f"the {text(self.op)} `{self.label}`"

    @property
    def label(self) -> str:
        return label(self.proto)

    @property
    def output(self) -> str:
        return self.outputs[0] if self.outputs else ""

    def input(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else ""

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.proto, name, default)


class Index:
    """All the graphs of one model in editable form, with its function calls inlined."""

    def __init__(self, model: Model, freeze_initializers: bool = False) -> None:
        self.model = model
        self.opset = standard_opset(model.proto)
        # Before IR 4, every initializer is also listed as an input, and is constant all the same.
        self.lists_initializers = model.proto.ir_version < 4
        self.freezes_initializers = freeze_initializers or self.lists_initializers
        self.functions = Functions(model.proto)
        self.functions.check_limits()
        self.graphs: list[Graph] = []
        # Maps each name that an edit created to the name in the original model that it derives from.
        self.origins: dict[str, str] = {}
        self.insertions = count(1)
        self._suffixes: dict[str, int] = {}
        self._names = set(_all_names(model.proto.graph))
        if bytes in map(type, self._names):
            raise InputError("a tensor's name is not valid UTF-8; the model is damaged, so export it again")
        self.root = Graph(self, model.proto.graph, None)
        self._pin_training_tensors()

    def _pin_training_tensors(self) -> None:
        """Protect the tensors that the model's training graphs and Gradient nodes refer to."""
        for training in self.model.proto.training_info:
            self._names.update(_all_names(training.algorithm))
            self.root.trained |= {
                binding.key for binding in (*training.initialization_binding, *training.update_binding)
            }
            self.root.pinned |= self.root.trained.union(*(node.input for node in training.algorithm.node))
        for node in (node for node in self.nodes() if node.op == "ai.onnx.preview.training::Gradient"):
            # A Gradient's attributes name the tensors that it differentiates between, which must keep their values.
            names = [text(name) for setting in node.proto.attribute for name in (setting.s, *setting.strings) if name]
            for name in names:
                node.graph.scope(name).pinned.add(name)
                node.graph.scope(name).trained.add(name)

    @property
    def has_overridable_initializers(self) -> bool:
        return any(map(self.root.is_overridable, self.root.initializers))

    def nodes(self) -> Iterator[Node]:
        return (node for graph in self.graphs for node in graph.nodes if not node.removed)

    def unique(self, wanted: str) -> str:
        """Reserve a name that the model does not use yet: `wanted`, with a number appended if needed."""
        name = wanted
        while name in self._names:
            self._suffixes[wanted] = self._suffixes.get(wanted, 1) + 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._names.add(name)
        return name

    def derived(self, name: str, suffix: str) -> str:
        """Reserve a new name for a tensor that derives from the tensor `name`."""
        origin = self.origins.get(name, name)
        fresh = self.unique(f"{origin}_{suffix}")
        self.origins[fresh] = origin
        return fresh

    def inline_every_call(self) -> None:
        """Write the model's proto with every expanded function call inlined, edited or not."""
        for node in self.nodes():
            if node.call:
                node.graph.touch(node)
        self.commit()

    def commit(self) -> None:
        """Write all edits to the model's proto."""
        # A call may pass a tensor that its function ignores. If that tensor was removed, the call must stay inlined.
        for node, calls in [(node, node.call.chain()) for node in self.nodes() if node.call]:
            if any(node.graph.is_gone(name) for call in calls if not call.touched for name in call.proto.input):
                node.graph.touch(node)
        inlined: list[FunctionProto] = []
        # Innermost first: a graph's proto is copied when the node that owns it is.
        for graph in reversed(self.graphs):
            if graph.changed:
                inlined += graph.write()
        if inlined:
            self.functions.settle(inlined)


class Graph:
    """An editable graph or subgraph, which tracks the producer and the consumers of each tensor."""

    def __init__(self, index: Index, proto: GraphProto, owner: Node | None) -> None:
        index.graphs.append(self)
        self.index, self.proto, self.owner = index, proto, owner
        self.inputs = {value.name for value in proto.input}
        self.initializers: dict[str, TensorProto] = {tensor.name: tensor for tensor in proto.initializer}
        self.sparse = {sparse.values.name for sparse in proto.sparse_initializer}
        self.added: dict[str, Tensor] = {}
        self.producers: dict[str, Node] = {}
        # Names that are read by something other than a node, such as graph outputs.
        self.pinned: set[str] = set()
        # Tensors that training updates or differentiates, and that are therefore not constant.
        self.trained: set[str] = set()
        self.nodes: list[Node] = []
        self.changed = False
        self._uses: dict[str, dict[Use, None]] = {}
        # Each name that no longer exists, with the name that inherits its value_info, if any.
        self._gone: dict[str, str | None] = {}
        # Names that have lost a consumer, and that `sweep` has yet to check.
        self._released: list[str] = []

        for original in in_order(proto.node):
            for inner, call in index.functions.expand(original, index.unique):
                node = Node(inner, self, (len(self.nodes),), call)
                node.subgraphs = [Graph(index, subgraph, node) for subgraph in subgraphs(inner)]
                self._attach(node)
        self.original_nodes = list(self.nodes)
        for name in self.producers.keys() & (self.inputs | self.initializers.keys()):
            raise InputError(f"the tensor `{name}` is defined twice; the model is damaged, so export it again")
        for value in proto.output:
            self.scope(value.name).pinned.add(value.name)
        self._annotating = {
            entry.value for note in proto.quantization_annotation for entry in note.quant_parameter_tensor_names
        }

    def scope(self, name: str) -> "Graph":
        """The graph that defines a name, as seen from this one."""
        graph = self
        while graph.owner and not (
            name in graph.producers
            or name in graph.initializers
            or name in graph.added
            or name in graph.inputs
            or name in graph.sparse
        ):
            graph = graph.owner.graph
        return graph

    @cached_property
    def names_in_subgraphs(self) -> set[str]:
        """The names that this graph's subgraphs define. ONNX forbids them for any outer tensor that they can see."""
        inner = [graph for node in self.original_nodes for graph in node.subgraphs]
        return set[str]().union(
            *(subgraph.names_in_subgraphs | {*subgraph.producers, *given_names(subgraph.proto)} for subgraph in inner)
        )

    def is_overridable(self, name: str) -> bool:
        """Whether a caller may feed another value for an initializer.

        It may if the initializer is also a graph input, unless --freeze-initializers is given. That flag doesn't apply
        to a subgraph, whose inputs are always fed by its Loop or Scan.
        """
        return name in self.inputs and (self.owner is not None or not self.index.freezes_initializers)

    def is_read(self, name: str) -> bool:
        return bool(self._uses.get(name)) or name in self.pinned

    def is_gone(self, name: str) -> bool:
        return name in self._gone or (self.owner is not None and self.owner.graph.is_gone(name))

    def uses(self, name: str) -> list[Use]:
        """The consumers of one of this graph's tensors, including those in subgraphs."""
        return list(self._uses.get(name, ()))

    def sole_consumer(self, name: str) -> Node | None:
        """The only consumer of a tensor. None if it has other uses, is a graph output, or is read in a subgraph."""
        uses = self._uses.get(name, ())
        if len(uses) != 1 or name in self.pinned:
            return None
        node, _ = next(iter(uses))
        return node if node.graph is self else None

    def set_input(self, node: Node, position: int, name: str) -> None:
        """Make a node read `name` at one position. An empty name removes an optional input."""
        node.inputs += [""] * (position + 1 - len(node.inputs))
        self._release(node, position)
        node.inputs[position] = name
        self._acquire(node, position)
        while node.inputs and not node.inputs[-1]:
            node.inputs.pop()
        self.touch(node)

    def add_constant(self, tensor: Tensor, like: str, suffix: str) -> str:
        """Add an initializer that is named after the tensor `like`, and return its name."""
        name = self.index.derived(like, suffix)
        # Under IR 3 an initializer must be listed as an input, which would change a subgraph's signature.
        home = self.index.root if self.index.lists_initializers else self
        home.added[name] = tensor
        return name

    def insert_after(self, anchor: Node, proto: NodeProto) -> Node:
        node = Node(proto, self, (*anchor.position, -next(self.index.insertions)), anchor.call)
        self._attach(node)
        self.touch(node)
        return node

    def insert_before(self, anchor: Node, proto: NodeProto) -> Node:
        *outer, last = anchor.position
        node = Node(proto, self, (*outer, last - 1, next(self.index.insertions)), anchor.call)
        self._attach(node)
        self.touch(node)
        return node

    def append_node(self, anchor: Node, op_type: str, constant: str, result: str, suffix: str) -> Node:
        """Add `result = op_type(anchor's result, constant)`, named after the anchor if that has a name."""
        proto = NodeProto(op_type=op_type, input=[anchor.output, constant], output=[result])
        if anchor.proto.name:
            proto.name = self.index.unique(f"{anchor.label}_{suffix}")
        return self.insert_after(anchor, proto)

    def remove(self, node: Node) -> None:
        node.removed = True
        for position in range(len(node.inputs)):
            self._release(node, position)
        for name in node.outputs:
            if self.producers.get(name) is node:
                del self.producers[name]
                self._gone[name] = None
        self.touch(node)

    def set_output(self, node: Node, name: str, position: int = 0) -> None:
        """Rename one of a node's outputs, without redirecting the consumers of the old name."""
        old = node.outputs[position]
        del self.producers[old]
        self._gone[old] = None if name in self._gone or name in self.producers else name
        node.outputs[position] = name
        self._define(name, node)
        self.touch(node)

    def redirect(self, old: str, new: str) -> None:
        """Make every consumer of `old` read `new` instead."""
        for node, position in self.uses(old):
            node.graph.set_input(node, position, new)

    def rename(self, old: str, new: str | None = None, *, same_shape: bool = True) -> None:
        """Rename a tensor at its producer and its consumers, to `new` or to a fresh name.

        A tensor is renamed whenever its value changes, so that a name never stands for two different values.
        """
        new = new or self.index.derived(old, "bnfold")
        self.set_output(self.producers[old], new, self.producers[old].outputs.index(old))
        self.redirect(old, new)
        if not same_shape:
            self._gone[old] = None  # so that its value_info is dropped, and not handed on

    def bypass(self, node: Node, data: str, keep_name: bool) -> None:
        """Remove a node whose output now equals the tensor `data`. With `keep_name`, `data` takes the output's name."""
        self.remove(node)
        if keep_name:
            self.rename(data, node.output)
        else:
            self.redirect(node.output, data)

    def touch(self, node: Node) -> None:
        """Mark a node as edited, along with the calls and graphs that contain it."""
        node.changed = self.changed = True
        if node.call:
            for call in node.call.chain():
                call.touched = True
        if self.owner and not self.owner.changed:
            self.owner.graph.touch(self.owner)

    def sweep(self) -> None:
        """Remove what the edits have left unused, but nothing that was unused before."""
        while self._released:
            name = self._released.pop()
            if self.is_read(name) or name in self._annotating:
                continue
            node = self.producers.get(name)
            if node and not node.subgraphs and not any(map(self.is_read, node.outputs)):
                self.remove(node)
            elif (name in self.initializers and not self.is_overridable(name)) or name in self.added:
                self.initializers.pop(name, None)
                self.added.pop(name, None)
                self._gone[name] = None
        if self.owner:
            self.owner.graph.sweep()

    def write(self) -> list[FunctionProto]:
        """Write this graph's edits to its proto, and return the functions whose calls stay inlined."""
        inlined = self._write_nodes()
        self._drop_removed_names()
        self._write_added_initializers()
        return inlined

    def _write_nodes(self) -> list[FunctionProto]:
        """Write the nodes in order. If an inlined function body was not edited, write the original call instead."""
        protos, restored = [], None
        inlined: dict[Call, FunctionProto] = {}
        for node in sorted(self.nodes, key=attrgetter("position")):
            calls = list(node.call.chain()) if node.call else []
            inlined |= {call: call.function for call in calls if call.touched}
            intact = [call for call in calls if not call.touched]
            if intact:
                if intact[-1] is not restored:
                    restored = intact[-1]
                    protos.append(restored.proto)
            elif not node.removed:
                if node.changed:
                    set_tensors(node.proto, node.inputs, node.outputs)
                protos.append(node.proto)
        _replace(self.proto.node, protos)
        return list(inlined.values())

    def _drop_removed_names(self) -> None:
        proto = self.proto
        _replace(proto.initializer, [tensor for tensor in proto.initializer if tensor.name not in self._gone])
        _replace(proto.input, [value for value in proto.input if value.name not in self._gone])
        for value in proto.value_info:
            while successor := self._gone.get(value.name):
                value.name = successor
        _replace(proto.value_info, [value for value in proto.value_info if value.name not in self._gone])
        # An annotation gives the scale of a tensor's old values, so it doesn't pass to the successor.
        _replace(
            proto.quantization_annotation, [a for a in proto.quantization_annotation if a.tensor_name not in self._gone]
        )

    def _write_added_initializers(self) -> None:
        proto = self.proto
        for name, tensor in self.added.items():
            self.index.model.store(tensor, proto.initializer.add(name=name))
            if self.index.lists_initializers:
                listed = proto.input.add(name=name).type.tensor_type
                listed.elem_type = tensor.elem_type
                listed.shape.SetInParent()
                for size in tensor.shape:
                    listed.shape.dim.add(dim_value=size)

    def _attach(self, node: Node) -> None:
        self.nodes.append(node)
        for position in range(len(node.inputs)):
            self._acquire(node, position)
        for name in node.outputs:
            if name:
                self._define(name, node)

    def _define(self, name: str, node: Node) -> None:
        self.producers[name] = node
        self._gone.pop(name, None)

    def _acquire(self, node: Node, position: int) -> None:
        if name := node.inputs[position]:
            self.scope(name)._uses.setdefault(name, {})[node, position] = None

    def _release(self, node: Node, position: int) -> None:
        if name := node.inputs[position]:
            # `scope` can't be used here, since a tensor that is being renamed has consumers but no definition.
            graph = self
            while (node, position) not in graph._uses.get(name, ()) and graph.owner:
                graph = graph.owner.graph
            del graph._uses[name][node, position]
            graph._released.append(name)


def _replace(field: Any, items: list[Any]) -> None:
    del field[:]
    field.extend(items)


def _all_names(graph: GraphProto) -> Iterator[str]:
    """Yield the name of every tensor and node in a graph and its subgraphs."""
    for values in (graph.input, graph.output, graph.value_info, graph.initializer):
        yield from (value.name for value in values)
    yield from (sparse.values.name for sparse in graph.sparse_initializer)
    for node in graph.node:
        yield text(node.name)
        yield from node.input
        yield from node.output
        for subgraph in subgraphs(node):
            yield from _all_names(subgraph)
