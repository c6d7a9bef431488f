"""Measures the errors of correct folds in each type, which the default tolerances rest on.

python benchmarks/accuracy.py MODEL.onnx ...
"""

import sys

import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16

import bnfold

# The reference evaluator, which runs these types, is too slow for larger models.
SMALL_BYTES = 10**6


def retyped(path, elem_type):
    model = onnx.version_converter.convert_version(onnx.load(path), 22)
    model.ir_version = 10
    constants = [node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"]
    for tensor in (*model.graph.initializer, *constants):
        if tensor.data_type == TensorProto.FLOAT:
            values = numpy_helper.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(elem_type))
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for node in model.graph.node:
        if node.op_type == "Cast" and node.attribute[0].i == TensorProto.FLOAT:
            node.attribute[0].i = elem_type
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = elem_type
    del model.graph.value_info[:]
    return model


def forms(path):
    yield "float32", onnx.load(path)
    for keep_io_types in (False, True):
        yield "float16", convert_float_to_float16(onnx.load(path), keep_io_types=keep_io_types)
    if onnx.load(path).ByteSize() < SMALL_BYTES:
        yield "float64", retyped(path, TensorProto.DOUBLE)
        yield "bfloat16", retyped(path, TensorProto.BFLOAT16)


def main():
    worst = {}
    for path in sys.argv[1:]:
        for name, model in forms(path):
            try:
                result = bnfold.fuse(model).verification
            except bnfold.BnfoldError as error:
                print(f"{path}, {name}: {error}")
                continue
            if result is not None:
                errors = [max((each.error for each in part), default=0) for part in (result.changes, result.outputs)]
                print(f"{path}, {name}: {errors[0]:.1e}, {errors[1]:.1e}", flush=True)
                worst[name] = list(map(max, errors, worst.get(name, errors)))
    print("\n| Type | At a changed tensor | At the outputs |\n|---|--:|--:|")
    for name, (change, output) in worst.items():
        print(f"| {name} | {change:.1e} | {output:.1e} |")


if __name__ == "__main__":
    main()
