"""Compares the inputs, outputs and metadata of two models."""

from collections.abc import Callable, Iterable, Iterator
from operator import eq
from typing import NamedTuple

from bnfold.graph.proto import ModelProto, ValueInfoProto, text
from bnfold.graph.signature import declared, describe, fed_inputs
from bnfold.wording import listed

_METADATA = ("producer_name", "producer_version", "domain", "model_version", "doc_string", "ir_version")


class _Signature(NamedTuple):
    """The type and shape of an input or output. None stands for a dynamic size, or for an unknown shape."""

    kind: tuple[object, ...]
    sizes: list[int | None] | None


_UNTYPED = _Signature((), None)


def interface_changes(original: ModelProto, other: ModelProto) -> list[str]:
    """Describe each difference in the inputs or outputs that would break a caller of the original."""
    return [
        *_changes("input", fed_inputs(original), fed_inputs(other), eq),
        *_changes("output", original.graph.output, other.graph.output, _may_agree),
    ]


def interface_warnings(original: ModelProto, other: ModelProto) -> Iterator[str]:
    """Describe the differences that need not affect a caller: in metadata, and in how the outputs are declared."""
    changed = [name for name in _METADATA if getattr(original, name) != getattr(other, name)]
    before, after = ({text(entry.key): entry.value for entry in model.metadata_props} for model in (original, other))
    changed += [f"`{key}`" for key in before | after if before.get(key) != after.get(key)]
    if any(opset not in other.opset_import for opset in original.opset_import):
        changed.append("opsets")
    if changed:
        yield f"the metadata differs: {listed(changed)}"
    restated = list(_changes("output", original.graph.output, other.graph.output, eq))
    if restated and not interface_changes(original, other):
        more = f" (one of {len(restated)} outputs that are declared differently)" if restated[1:] else ""
        yield f"{restated[0]}{more}; the values are compared as usual"


def _changes(
    role: str,
    before: Iterable[ValueInfoProto],
    after: Iterable[ValueInfoProto],
    agree: Callable[[_Signature, _Signature], bool],
) -> Iterator[str]:
    """Describe how two lists of inputs, or of outputs, differ. `role` is "input" or "output"."""
    old, new = ({text(value.name): value for value in values} for values in (before, after))
    yield from (f"the {role} `{name}` is gone" for name in old if name not in new)
    yield from (f"the {role} `{name}` is new" for name in new if name not in old)
    for name in old:
        if name in new and not agree(_signature(old[name]), _signature(new[name])):
            yield f"the {role} `{name}` was {describe(old[name])}, and is {describe(new[name])}"
    if old.keys() == new.keys() and list(old) != list(new):
        yield f"the {role}s are in another order"


def _may_agree(first: _Signature, second: _Signature) -> bool:
    """Whether one value could have both signatures.

    A tool may infer more of an output's shape than the exporter declared, or less.
    """
    if _UNTYPED in (first, second):
        return True
    if first.kind != second.kind or first.sizes is None or second.sizes is None:
        return first.kind == second.kind
    return len(first.sizes) == len(second.sizes) and all(
        a == b or None in (a, b) for a, b in zip(first.sizes, second.sizes, strict=True)
    )


def _signature(value: ValueInfoProto) -> _Signature:
    """The declared type and shape, without the names of dynamic dimensions, which don't matter to a caller."""
    containers = []
    inner = value.type
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        containers.append(kind)
        inner = getattr(inner, kind).elem_type
    if kind != "tensor_type":
        return _Signature((*containers, inner), None) if kind else _UNTYPED
    elem_type, shape = declared(ValueInfoProto(type=inner))
    sizes = None if shape is None else [size if isinstance(size, int) else None for size in shape]
    return _Signature((*containers, elem_type), sizes)
