"""Compares what two models show to their callers."""

from collections.abc import Iterable, Iterator

from bnfold.model.inference import declared
from bnfold.model.proto import ModelProto, ValueInfoProto, text
from bnfold.model.signature import describe, fed_inputs

_METADATA = ("producer_name", "producer_version", "domain", "model_version", "doc_string", "ir_version")


def interface_changes(original: ModelProto, fused: ModelProto) -> list[str]:
    return [
        *_changes("input", fed_inputs(original), fed_inputs(fused)),
        *_changes("output", original.graph.output, fused.graph.output),
    ]


def metadata_changes(original: ModelProto, fused: ModelProto) -> list[str]:
    changed = [name for name in _METADATA if getattr(original, name) != getattr(fused, name)]
    before, after = ({text(each.key): each.value for each in model.metadata_props} for model in (original, fused))
    changed += [f"`{key}`" for key in before | after if before.get(key) != after.get(key)]
    if any(each not in fused.opset_import for each in original.opset_import):
        changed.append("opsets")
    return [f"the metadata differs: {', '.join(changed)}"] if changed else []


def _changes(role: str, before: Iterable[ValueInfoProto], after: Iterable[ValueInfoProto]) -> Iterator[str]:
    old, new = ({text(value.name): value for value in values} for values in (before, after))
    yield from (f"the {role} `{name}` is gone" for name in old if name not in new)
    yield from (f"the {role} `{name}` is new" for name in new if name not in old)
    for name in old:
        if name in new and _signature(old[name]) != _signature(new[name]):
            yield f"the {role} `{name}` was {describe(old[name])}, and is {describe(new[name])}"
    if old.keys() == new.keys() and list(old) != list(new):
        yield f"the {role}s are in another order"


def _signature(value: ValueInfoProto) -> object:
    """A caller can tell a fixed dimension from a free one, but not one name for a free one from another."""
    if not value.type.HasField("tensor_type"):
        return value.type
    elem_type, shape = declared(value)
    return elem_type, shape and [size if isinstance(size, int) else None for size in shape]
