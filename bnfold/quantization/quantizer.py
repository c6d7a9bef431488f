"""Calls onnxruntime's calibration and its QDQ quantizer."""

import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from onnx import numpy_helper
from onnxruntime.quantization import CalibrationMethod, QuantType
from onnxruntime.quantization.calibrate import MinMaxCalibrater, TensorsData
from onnxruntime.quantization.qdq_quantizer import QDQQuantizer
from onnxruntime.quantization.quant_utils import add_infer_metadata
from onnxruntime.quantization.registry import QDQRegistry, QLinearOpsRegistry

from bnfold.errors import InputError
from bnfold.inputs.data import Sample
from bnfold.inputs.generated import Shapes
from bnfold.model.dtypes import FLOAT, Array
from bnfold.model.order import in_order
from bnfold.model.proto import ModelProto, attribute
from bnfold.options import QuantizeOptions
from bnfold.quantization.preparation import Prepared
from bnfold.results import RangeMethod
from bnfold.runtime.sessions import brief, open_session, session_options

# The same operators as quantize_static takes.
_OPERATORS = sorted({*QLinearOpsRegistry, *QDQRegistry})
# How far each method's range lies from the average of the samples' extremes towards the extremes of all.
RANGE_METHODS: dict[RangeMethod, float] = {"extremes": 1, "halfway": 0.5, "average": 0}
# Among fewer values than this, the extremes are no outliers. A tensor that has fewer in a piece, such as a classifier's
# output, keeps its extremes. One that has fewer in all the data gets more room, since other data will pass them.
_MANY_VALUES, _HEADROOM = 4096, 1.25
_NOT_FINITE = "it reads or makes a tensor with infinite values"


class Calibration:
    """The range of each tensor, as the extremes of all pieces of data and as the average of each piece's extremes."""

    def __init__(
        self, prepared: Prepared, shapes: Shapes, floats: list[str], folder: Path, custom_ops: Sequence[Path]
    ) -> None:
        """`shapes` are those that the tensors have on one piece, and `floats` the computed tensors in float32."""
        self._floats = floats
        folder = Path(tempfile.mkdtemp(dir=folder))
        path, augmented = folder / "float.onnx", folder / "augmented.onnx"
        path.write_bytes(self.with_types(prepared.proto).SerializeToString())
        with _explained():
            self._calibrater = MinMaxCalibrater(path, _OPERATORS, str(augmented))
            self._calibrater.augment_graph()
            self._calibrater.infer_session = open_session(str(augmented), session_options(custom_ops, timed=True))
        self._calibrater.model = None
        shutil.rmtree(folder, ignore_errors=True)
        self._prepared, self._names, self._pieces = prepared, list[str](), 0
        # Each tensor has a row, with minus its lowest value and its highest.
        self._extremes = self._sums = np.zeros((0, 2))
        self.shapes, self.samples = shapes, 0

    def with_types(self, proto: ModelProto) -> ModelProto:
        """The quantizer skips a tensor of unknown type, and shape inference stops at an operator that it lacks."""
        model = ModelProto()
        model.CopyFrom(proto)
        model.graph.ClearField("value_info")
        outputs = {each.name: each for each in model.graph.output}
        for name in self._floats:
            (outputs.get(name) or model.graph.value_info.add(name=name)).type.tensor_type.elem_type = FLOAT
        add_infer_metadata(model)  # or else the quantizer would save the model, and infer the types again
        return model

    def add(self, sample: Sample) -> None:
        reader = _Reader([sample.feeds])
        with _explained():
            self._calibrater.calibrate_tensors_range = None
            self._calibrater.collect_data(reader)
        found = self._calibrater.calibrate_tensors_range
        self._names = self._names or list(found)
        ends = np.array([found[name].range_value for name in self._names], np.float64).reshape(-1, 2) * [-1, 1]
        # An empty tensor has its highest value below its lowest, and no effect on the range.
        ends[ends.sum(1) < 0] = 0
        self._extremes = np.maximum(self._extremes, ends) if self._pieces else ends
        self._sums = self._sums + ends if self._pieces else ends
        self._pieces, self.samples = self._pieces + 1, self.samples + sample.count

    def ranges(self, method: RangeMethod) -> dict[str, Array]:
        average = self._sums / self._pieces
        sizes = np.array([prod(self.shapes.get(name, ())) for name in self._names]).reshape(-1, 1)
        ends = average + np.where(sizes < _MANY_VALUES, 1, RANGE_METHODS[method]) * (self._extremes - average)
        # A Clip that the quantizer drops leaves its work to the range, which must stay within its bounds.
        clipped = {step.outputs[0] for step in self._prepared.flow.steps if step.op == "Clip"}
        is_open = np.array([name not in clipped for name in self._names]).reshape(-1, 1)
        ends *= np.where(is_open & (sizes * self._pieces < _MANY_VALUES), _HEADROOM, 1) * [-1, 1]
        return dict(zip(self._names, np.nan_to_num(ends, posinf=0, neginf=0).astype(np.float32), strict=True))

    def float_nodes(self) -> dict[str, str]:
        """The prepared model's, and the nodes that no scale would suit, such as those around a mask of -inf."""
        unbounded = {
            name for name, ends in zip(self._names, self._extremes, strict=True) if not np.isfinite(ends).all()
        }
        steps = (step for step in self._prepared.flow.steps if step.proto.op_type in _OPERATORS)
        touching = [step.proto.name for step in steps if not unbounded.isdisjoint((*step.reads, *step.outputs))]
        return dict.fromkeys(touching, _NOT_FINITE) | self._prepared.float_nodes


def quantized(
    proto: ModelProto,
    calibration: Calibration,
    method: RangeMethod,
    options: QuantizeOptions,
    in_int16: Collection[str],
    in_seven_bits: Collection[str],
    known_scales: Mapping[str, Array],
) -> ModelProto:
    """A copy of the model in QDQ form. The last three arguments name tensors of the float model."""
    model, weights = calibration.with_types(proto), {each.name for each in proto.graph.initializer}
    is_signed = options.activations == "int8"
    # 16 bits have steps to spare, so they need not clip any value.
    widest = {name: ends for name, ends in calibration.ranges("extremes").items() if name in in_int16}
    ranges = {name: (ends[:1], ends[1:]) for name, ends in (calibration.ranges(method) | widest).items()}
    axes = _weight_axes(proto) if not options.per_tensor else {}
    # A change without an axis gives a weight one scale.
    changes: dict[str, dict[str, Any]] = {
        name: {"quant_type": QuantType.QInt8} for name, axis in axes.items() if axis is None
    }
    changes |= {name: {"reduce_range": True} for name in in_seven_bits}
    for name in in_int16:
        changes[name] = {"quant_type": QuantType.QInt16 if name in weights or is_signed else QuantType.QUInt16}
    for name in (name for name in changes if axes.get(name) is not None):
        changes[name]["axis"] = axes[name]
    overrides = {name: [each] for name, each in changes.items()}
    for name in known_scales.keys() & axes.keys() - changes.keys():
        overrides[name] = [{"axis": axes[name], "scale": each, "zero_point": 0} for each in known_scales[name]]
    with _explained():
        quantizer = QDQQuantizer(
            model,
            not options.per_tensor,
            False,
            QuantType.QInt8,
            QuantType.QInt8 if is_signed else QuantType.QUInt8,
            TensorsData(CalibrationMethod.MinMax, ranges),
            [],
            list(calibration.float_nodes()),
            _OPERATORS,
            {"TensorQuantOverrides": overrides},
        )
        result: ModelProto = quantizer.quantize_model()
    nodes = in_order(list(result.graph.node))
    result.graph.ClearField("node")
    result.graph.node.extend(nodes)
    # A copy holds none of the float weights that were removed.
    return ModelProto.FromString(result.SerializeToString())


def weight_scales(source: ModelProto, result: ModelProto) -> dict[str, Array]:
    """The scales that the quantizer gave each layer's channels. Finding them again would take half of its time."""
    stored = {each.name: each for each in result.graph.initializer}
    found = {name: stored.get(f"{name}_scale") for name in _weight_axes(source)}
    return {name: numpy_helper.to_array(each) for name, each in found.items() if each is not None and each.dims}


def _weight_axes(proto: ModelProto) -> dict[str, int | None]:
    """The axis of each convolution's and Gemm's output channels.

    None where the bias doesn't have one value for each index of it, which the quantizer needs for a scale each.
    """
    shapes, axes = {each.name: tuple(each.dims) for each in proto.graph.initializer}, dict[str, int | None]()
    for node in proto.graph.node:
        if node.op_type in ("Conv", "ConvTranspose", "Gemm") and node.input[1] in shapes:
            name, axis = node.input[1], 0 if node.op_type == "Conv" or attribute(node, "transB") else 1
            channels = (shapes[name][axis],)
            is_grouped = node.op_type == "ConvTranspose" and attribute(node, "group", 1) > 1
            fits = not is_grouped and all(shapes.get(bias, channels) == channels for bias in node.input[2:])
            axes[name] = axis if fits and axes.get(name, axis) == axis else None
    return axes


class _Reader:
    def __init__(self, batches: Iterable[Mapping[str, Any]]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> Mapping[str, Any] | None:
        return next(self._batches, None)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # the quantizer's errors have no common base
        hint = "leave the node out with --keep-float NAME"
        raise InputError(f"onnxruntime's quantizer refuses the model ({brief(error)}); {hint}") from None
