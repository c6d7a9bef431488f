"""The inputs and outputs that a model declares."""

from bnfold.graph.dtypes import FLOATS, DType, numpy_type, type_name
from bnfold.graph.proto import ModelProto, ValueInfoProto

Dim = int | str | None
Shape = tuple[Dim, ...]


def fed_inputs(model: ModelProto) -> list[ValueInfoProto]:
    """The graph inputs that a caller must feed, which are those without an initializer."""
    stored = {tensor.name for tensor in model.graph.initializer} | {
        sparse.values.name for sparse in model.graph.sparse_initializer
    }
    return [value for value in model.graph.input if value.name not in stored]


def float_inputs(model: ModelProto) -> dict[str, DType]:
    """The NumPy type of each floating-point input that a caller must feed."""
    types = {value.name: value.type.tensor_type.elem_type for value in fed_inputs(model)}
    return {name: numpy_type(elem_type) for name, elem_type in types.items() if elem_type in FLOATS}


def set_sizes(value: ValueInfoProto, sizes: Shape) -> None:
    """Fix each dynamic dimension of a value for which `sizes` has a number."""
    shape = value.type.tensor_type.shape
    shape.SetInParent()
    for _ in sizes[len(shape.dim) :]:
        shape.dim.add()
    for dim, size in zip(shape.dim, sizes, strict=False):
        if isinstance(size, int) and dim.dim_value <= 0:
            dim.dim_value = size


def describe(value: ValueInfoProto) -> str:
    """A value's type and shape as text, such as `float32[N, 3, ?, ?]`."""
    if not value.type.HasField("tensor_type"):
        return (value.type.WhichOneof("value") or "untyped").removesuffix("_type")
    elem_type, shape = declared(value)
    dims = "" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
    return f"{type_name(elem_type)}{dims}"


def fits(stated: Shape | None, sizes: tuple[int, ...]) -> bool:
    """Whether an array of these sizes matches a declared shape."""
    return stated is None or (
        len(stated) == len(sizes) and all(a == b or not isinstance(a, int) for a, b in zip(stated, sizes, strict=True))
    )


def declared(value: ValueInfoProto) -> tuple[int, Shape | None]:
    """A value's element type and shape. Exporters write an unknown dimension as nothing, 0, -1 or `?`."""
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return tensor.elem_type, None
    return tensor.elem_type, tuple(
        dim.dim_value if dim.dim_value > 0 else dim.dim_param if dim.dim_param not in ("", "?") else None
        for dim in tensor.shape.dim
    )
