"""Inlines calls of local functions, and records each call so that it can be restored if its body is not edited."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import zip_longest

from bnfold.errors import InputError
from bnfold.graph.order import MAX_NESTING, in_order
from bnfold.graph.proto import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    domain_of,
    label,
    nested_nodes,
    set_tensors,
    standard_opset,
    subgraphs,
    text,
)

MAX_EXPANDED_NODES = 500_000

Key = tuple[str, str, str]


@dataclass(eq=False)
class Call:
    """An inlined function call.

    `outer` is the call that contains it, and `touched` says whether its body was edited.
    """

    proto: NodeProto
    function: FunctionProto
    outer: "Call | None"
    touched: bool = False

    def chain(self) -> Iterator["Call"]:
        """This call, and those around it, innermost first."""
        call: Call | None = self
        while call:
            yield call
            call = call.outer


class Functions:
    """A model's local functions."""

    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self._by_key = {_key(function): function for function in model.functions}
        self._opsets = {domain_of(opset.domain): opset.version for opset in model.opset_import} | {
            "": standard_opset(model)
        }
        self._measures: dict[Key, tuple[int, int] | None] = {}
        self.expanded: set[Key] = set()

    def callee(self, node: NodeProto) -> FunctionProto | None:
        return self._by_key.get((node.domain, node.op_type, node.overload)) if self._by_key else None

    def check_limits(self) -> None:
        """Raise InputError if the functions are recursive, nest too deeply or expand to too many nodes."""
        nodes, _ = self._measure(self._model.graph, 0)
        if self._by_key and nodes > MAX_EXPANDED_NODES + len(self._model.graph.node):
            raise InputError(f"the model's functions expand to over {MAX_EXPANDED_NODES} nodes; export it without them")

    def expand(
        self, node: NodeProto, fresh: Callable[[str], str], outer: Call | None = None
    ) -> Iterator[tuple[NodeProto, Call | None]]:
        """Yield the nodes that a node inlines to, each with the call that it came from.

        A node that is not a call is yielded as it is, and so is a call whose function imports another version of an
        opset. `fresh` makes a name unique.
        """
        function = self.callee(node)
        if function is None or any(
            self._opsets.get(domain_of(opset.domain), opset.version) != opset.version for opset in function.opset_import
        ):
            yield node, outer
            return
        self._opsets |= {domain_of(opset.domain): opset.version for opset in function.opset_import}
        self.expanded.add(_key(function))
        call = Call(node, function, outer)
        for inner in in_order(_instantiate(node, function, fresh)):
            yield from self.expand(inner, fresh, call)

    def never_expanded(self) -> list[FunctionProto]:
        return [function for key, function in self._by_key.items() if key not in self.expanded]

    def settle(self, inlined: list[FunctionProto]) -> None:
        """Add the inlined functions' opset imports to the model, and drop the functions that are no longer called."""
        model = self._model
        imported = {domain_of(opset.domain) for opset in model.opset_import}
        for function in inlined:
            for opset in function.opset_import:
                if domain_of(opset.domain) not in imported:
                    imported.add(domain_of(opset.domain))
                    model.opset_import.append(opset)
        bodies: list[GraphProto | FunctionProto] = [model.graph, *self.never_expanded()]
        kept = {_key(function) for function in self.never_expanded()}
        while bodies:
            for node in nested_nodes(bodies.pop()):
                callee = self.callee(node)
                if callee is not None and _key(callee) not in kept:
                    kept.add(_key(callee))
                    bodies.append(callee)
        for position in reversed(range(len(model.functions))):
            if _key(model.functions[position]) not in kept:
                del model.functions[position]

    def _measure(self, body: GraphProto | FunctionProto, depth: int) -> tuple[int, int]:
        """The number of nodes that a body expands to, and how deep they nest."""
        nodes = height = 0
        if depth <= MAX_NESTING:
            for node in body.node:
                inner = [self._measure(graph, depth + 1) for graph in subgraphs(node)]
                if (function := self.callee(node)) is not None:
                    inner.append(self._measure_function(function, depth + 1))
                nodes += 1
                for inner_nodes, inner_height in inner:
                    nodes = nodes + inner_nodes
                    height = max(height, inner_height + 1)
        if depth + height > MAX_NESTING:
            raise InputError(f"subgraphs and functions nest more than {MAX_NESTING} deep; export a flatter model")
        return nodes, height

    def _measure_function(self, function: FunctionProto, depth: int) -> tuple[int, int]:
        """`_measure` for a function, cached. Raises InputError if the function calls itself."""
        key = _key(function)
        if key not in self._measures:
            self._measures[key] = None
            self._measures[key] = self._measure(function, depth)
        measure = self._measures[key]
        if measure is None:
            raise InputError(f"the function `{text(function.name)}` is recursive, which ONNX forbids; use a Loop")
        return measure


def _key(function: FunctionProto) -> Key:
    return function.domain, function.name, function.overload


def _instantiate(call: NodeProto, function: FunctionProto, fresh: Callable[[str], str]) -> list[NodeProto]:
    """A copy of a function's body, with the call's tensors and attributes substituted and inner names made unique."""
    prefix = label(call)
    names = {"": ""} | dict(zip_longest(function.input, call.input[: len(function.input)], fillvalue=""))
    forwarded = []
    for formal, actual in zip(function.output, call.output, strict=False):
        if actual and formal in names:
            forwarded.append(NodeProto(op_type="Identity", input=[names[formal]], output=[actual]))
        elif actual:
            names[formal] = actual
    arguments = {setting.name: setting for setting in call.attribute}
    defaults = {default.name: default for default in function.attribute_proto if default.name not in arguments}

    def renamed(name: str) -> str:
        if name not in names:
            names[name] = fresh(f"{prefix}/{text(name)}")
        return names[name]

    def specialize(node: NodeProto) -> None:
        # A default graph attribute uses the function's tensor names, so it is bound before the renaming. One that the
        # call passes uses the caller's names, so it is bound afterwards.
        _bind_attributes(node, defaults)
        set_tensors(node, [renamed(name) for name in node.input], [renamed(name) for name in node.output])
        if node.name:
            node.name = fresh(f"{prefix}/{text(node.name)}")
        for graph in subgraphs(node):
            sparse = (sparse.values for sparse in graph.sparse_initializer)
            for named in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
                named.name = renamed(named.name)  # type: ignore[attr-defined]
            for inner in graph.node:
                specialize(inner)
        _bind_attributes(node, arguments)
        for position in reversed(range(len(node.attribute))):
            if node.attribute[position].ref_attr_name:
                del node.attribute[position]

    body = FunctionProto(node=function.node).node
    for node in body:
        specialize(node)
    return [*body, *forwarded]


def _bind_attributes(node: NodeProto, arguments: dict[str, AttributeProto]) -> None:
    for setting in node.attribute:
        if setting.ref_attr_name in arguments:
            name = setting.name
            setting.CopyFrom(arguments[setting.ref_attr_name])
            setting.name = name
