"""Small classifiers whose right answers are known, and statistics as training would leave them."""

import numpy as np
from PIL import Image

from tests.helpers.nets import build, run


def passing_on(classes=4, batch="batch"):
    """A classifier whose scores are its input."""
    return build(lambda n: n.MatMul(n.input(batch, classes), np.eye(classes, dtype=np.float32)))


def answering(classes=4, batch="batch"):
    """A classifier like `passing_on`, except that a score over 5 moves to the next class."""

    def make(n):
        x = n.input(batch, classes)
        moved = n.Mul(n.Relu(n.Sub(x, 5.0)), 10.0)
        n.Add(x, n.MatMul(moved, np.roll(np.eye(classes, dtype=np.float32), 1, 1)))
        n.nodes[-1].output[0] = passing_on(classes).graph.output[0].name
        return n.nodes[-1].output[0]

    return build(make)


def labelled(count, lost=0, gained=0, classes=4):
    """Returns labelled samples for the two classifiers above.

    Only `passing_on` gets `lost` of them right, and only `answering` gets `gained` of them right.
    """
    labels = np.arange(count) % classes
    x = np.eye(classes, dtype=np.float32)[labels] + np.random.default_rng(0).random((count, classes), np.float32) * 0.45
    x[: lost + gained] *= 10
    labels[lost : lost + gained] = (labels[lost : lost + gained] + 1) % classes
    return {"x1": x, "labels": labels}


def trained_on(x, dtype=np.float32):
    """A Conv, and a BatchNormalization that has the statistics of its results on `x`."""
    channels = x.shape[1]

    def first_layer(n):
        source = n.input("batch", channels, *x.shape[2:], dtype=dtype)
        return n.conv(source if dtype == np.float32 else n.Cast(source, to=1), (channels, 8), (3, 3))

    seen = run(build(first_layer), {"x1": x.astype(dtype)})[0].astype(np.float64)
    mean, var = seen.mean((0, 2, 3)), seen.var((0, 2, 3))
    return build(lambda n: n.conv(n.Relu(n.bn(first_layer(n), 8, mean=mean, var=var)), (8, 4)))


def pictures(folder, channels=3, count=32):
    """Writes random images to a folder, and returns their pixels with the channels first."""
    pixels = np.random.default_rng(0).integers(0, 200, (count, 8, 8, channels), np.uint8)
    folder.mkdir()
    for number, picture in enumerate(pixels):
        Image.fromarray(picture.squeeze()).save(folder / f"{number}.png")
    return np.float32(pixels.transpose(0, 3, 1, 2))
