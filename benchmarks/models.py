"""The models of the benchmark: generated ones, and ResNet-50's architecture with seeded weights."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Builder:
    """Adds nodes to a model. With `external`, weights go straight to the data file, so any size fits in memory."""

    def __init__(self, path, shape, external=False):
        self.path, self.rng = path, np.random.default_rng(0)
        self.model = helper.make_model(
            onnx.GraphProto(name=path.stem), ir_version=8, opset_imports=[helper.make_opsetid("", 17)]
        )
        self.graph = self.model.graph
        self.graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape))
        self.data = path.with_name(f"{path.name}.data") if external else None
        if self.data:
            self.data.write_bytes(b"")

    def constant(self, values):
        tensor = numpy_helper.from_array(values.astype(np.float32, copy=False), f"c{len(self.graph.initializer)}")
        if self.data and values.size > 256:
            onnx.external_data_helper.set_external_data(
                tensor, self.data.name, self.data.stat().st_size, 4 * values.size
            )
            with open(self.data, "ab") as file:
                file.write(tensor.raw_data)
            tensor.ClearField("raw_data")
        self.graph.initializer.append(tensor)
        return tensor.name

    def node(self, op_type, *inputs, **attributes):
        name = f"t{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op_type, inputs, [name], name=f"{name}_node", **attributes))
        return name

    def weights(self, *shape):
        return self.constant(self.rng.standard_normal(shape, np.float32) * np.float32(np.prod(shape[1:]) ** -0.5))

    def conv(self, x, inputs, outputs, kernel=3, stride=1):
        geometry = {"kernel_shape": [kernel] * 2, "pads": [kernel // 2] * 4, "strides": [stride] * 2}
        return self.node("Conv", x, self.weights(outputs, inputs, kernel, kernel), **geometry)

    def bn(self, x, channels):
        ranges = ((0.5, 1.5), (-0.5, 0.5), (-0.5, 0.5), (0.5, 1.5))
        return self.node(
            "BatchNormalization", x, *(self.constant(self.rng.uniform(*ends, channels)) for ends in ranges)
        )

    def conv_bn(self, x, inputs, outputs, kernel=3, stride=1, relu=True):
        y = self.bn(self.conv(x, inputs, outputs, kernel, stride), outputs)
        return self.node("Relu", y) if relu else y

    def save(self, *outputs, rank=4):
        self.graph.output.extend(
            helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT, [None] * rank) for y in outputs
        )
        self.path.write_bytes(self.model.SerializeToString())


def blocks(path, count, channels, external=False):
    b, y = Builder(path, (1, channels, 4, 4), external), "x"
    for _ in range(count):
        y = b.conv_bn(y, channels, channels)
    b.save(y)


def residual_chain(path, count):
    """Writes a chain of pre-activation blocks. Every other normalization lies on the long trunk, and can't fold."""
    b = Builder(path, (1, 4, 4, 4))
    y = b.conv("x", 4, 4)
    for _ in range(count):
        y = b.node("Add", y, b.conv(b.conv_bn(b.node("Relu", b.bn(y, 4)), 4, 4), 4, 4))
    b.save(y)


def dense_block(path, count):
    """Writes a DenseNet block, in which each layer adds one channel to a running Concat."""
    b = Builder(path, (1, 4, 4, 4))
    y = b.conv("x", 4, 4)
    for channels in range(4, 4 + count):
        new = b.conv(b.conv_bn(b.node("Relu", b.bn(y, channels)), channels, 2, kernel=1), 2, 1)
        y = b.node("Concat", y, new, axis=1)
    b.save(b.node("Relu", b.bn(y, 4 + count)))


def large_image(path):
    """Writes a model shaped like a segmentation network: few channels, at full size, with a skip connection."""
    b = Builder(path, (1, 3, 2048, 2048))
    skip = b.conv_bn(b.conv_bn("x", 3, 16), 16, 16)
    low = b.conv_bn(b.conv_bn(skip, 16, 32, stride=2), 32, 16)
    y = b.node("Add", b.node("Resize", low, "", b.constant(np.array([1, 1, 2, 2]))), skip)
    b.save(b.conv(b.conv_bn(y, 16, 16), 16, 2, kernel=1))


def many_outputs(path, count):
    """Writes a chain of blocks, each of which is an output too."""
    b, outputs = Builder(path, (1, 4, 4, 4)), ["x"]
    for _ in range(count):
        outputs.append(b.conv_bn(outputs[-1], 4, 4))
    b.save(*outputs[1:])


def resnet50(path):
    b, channels = Builder(path, (1, 3, 224, 224)), 64
    y = b.node("MaxPool", b.conv_bn("x", 3, 64, 7, 2), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for number in range(count):
            stride = 2 if number == 0 and width > 64 else 1
            body = b.conv_bn(b.conv_bn(y, channels, width, 1), width, width, 3, stride)
            shortcut = y if number else b.conv_bn(y, channels, 4 * width, 1, stride, relu=False)
            y = b.node("Relu", b.node("Add", b.conv_bn(body, width, 4 * width, 1, relu=False), shortcut))
            channels = 4 * width
    features = b.node("Flatten", b.node("GlobalAveragePool", y))
    b.save(b.node("Gemm", features, b.weights(1000, channels), transB=1), rank=2)


MODELS = {
    "half_gb": lambda path: blocks(path, 14, 1024),
    "three_gb": lambda path: blocks(path, 80, 1024, external=True),
    "resnet50_seeded": resnet50,
    "large_image": large_image,
    "outputs_300": lambda path: many_outputs(path, 300),
    "outputs_3000": lambda path: many_outputs(path, 3000),
    "blocks_3": lambda path: blocks(path, 3, 1024),
    "blocks_30": lambda path: blocks(path, 30, 1024),
    "tiny_1": lambda path: blocks(path, 1, 4),
    "tiny_1000": lambda path: blocks(path, 1000, 4),
    "tiny_3000": lambda path: blocks(path, 3000, 4),
    "tiny_30000": lambda path: blocks(path, 30000, 4),
    "residual_500": lambda path: residual_chain(path, 500),
    "residual_5000": lambda path: residual_chain(path, 5000),
    "dense_200": lambda path: dense_block(path, 200),
    "dense_2000": lambda path: dense_block(path, 2000),
}
