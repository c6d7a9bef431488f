"""Trains the sample models for a moment on synthetic waves, and exports them with their normalizations in place.

pip install torch onnx onnxscript    # in an environment of its own
python sample_models/make.py
"""

from pathlib import Path

import onnx
import torch
from torch import nn

FOLDER = Path(__file__).parent
CLASSES = 8


def conv_bn(inputs, outputs, kernel=3, stride=1, groups=1, activation=None):
    layers = [
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
    ]
    return nn.Sequential(*layers, *([activation()] if activation else []))


class Residual(nn.Module):
    def __init__(self, body, shortcut=None, activation=nn.Identity):
        super().__init__()
        self.body, self.shortcut, self.activation = body, shortcut or nn.Identity(), activation()

    def forward(self, x):
        return self.activation(self.body(x) + self.shortcut(x))


def classifier(width):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES)


def resnet():
    def block(inputs, outputs, stride):
        body = nn.Sequential(conv_bn(inputs, outputs, 3, stride, activation=nn.ReLU), conv_bn(outputs, outputs))
        return Residual(body, conv_bn(inputs, outputs, 1, stride) if stride > 1 else None, nn.ReLU)

    stem = conv_bn(3, 16, activation=nn.ReLU)
    return nn.Sequential(stem, block(16, 16, 1), block(16, 32, 2), block(32, 48, 2), *classifier(48))


def mobilenet():
    def block(inputs, outputs, stride):
        wide = 4 * inputs
        body = nn.Sequential(
            conv_bn(inputs, wide, 1, activation=nn.ReLU6),
            conv_bn(wide, wide, 3, stride, wide, nn.ReLU6),
            conv_bn(wide, outputs, 1),
        )
        return Residual(body) if inputs == outputs else body

    blocks = block(16, 16, 1), block(16, 24, 2), block(24, 24, 1), block(24, 32, 2)
    return nn.Sequential(conv_bn(3, 16, activation=nn.ReLU6), *blocks, *classifier(32))


def speech():
    """A time-delay network: each normalization follows its Relu, so only one before an unpadded layer can fold."""

    def layer(inputs, kernel, dilation=1):
        conv = nn.Conv1d(inputs, 64, kernel, dilation=dilation, padding=kernel // 2 * dilation)
        return nn.Sequential(conv, nn.ReLU(), nn.BatchNorm1d(64))

    layers = layer(40, 5), layer(64, 3, 2), layer(64, 3, 3), layer(64, 1), layer(64, 1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, CLASSES))


def train(net, shape):
    """The task is to tell the frequency of a wave under noise."""
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(150):
        labels = torch.randint(CLASSES, (32,))
        phases = (labels[:, None] + 1) * 0.3 * torch.arange(shape[-1]) + 6.3 * torch.rand(32, 1)
        waves = torch.sin(phases).reshape(32, *[1] * (len(shape) - 1), -1)
        loss = nn.functional.cross_entropy(net(0.4 * waves + torch.randn(32, *shape)), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return net.eval()


def export(build, input_name, shape, **options):
    torch.manual_seed(0)
    path = FOLDER / f"{build.__name__}.onnx"
    names = {"input_names": [input_name], "output_names": ["logits"]}
    torch.onnx.export(train(build(), shape), (torch.randn(1, *shape),), path, external_data=False, **names, **options)
    model = onnx.load(path)
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of the machine that exported it
    onnx.save(model, path)


if __name__ == "__main__":
    unfolded = {"dynamo": False, "do_constant_folding": False, "opset_version": 17}
    export(resnet, "image", (3, 32, 32), dynamic_axes={"image": {0: "batch", 2: "height", 3: "width"}}, **unfolded)
    export(mobilenet, "image", (3, 32, 32), dynamic_axes={"image": {0: "batch"}}, **unfolded)
    export(speech, "features", (40, 100))
