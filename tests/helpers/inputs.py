"""Shows what a model is fed from a file of data."""

import numpy as np

import bnfold
from bnfold.data.inputs import Inputs
from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.io.read import load
from bnfold.options import ImageOptions, RunOptions
from tests.helpers.nets import build


def taking(*shapes, dtype=np.float32):
    """A model that returns its inputs, which have these shapes."""
    return build(lambda n: [n.Identity(n.input(*shape, dtype=dtype)) for shape in shapes], opset=21, ir=10)


def read(model, path, shape=None, **images):
    """Reads data for a model. Returns each batch's arrays, and the assumptions that were made."""
    inputs = Inputs(Dataflow.of(load(model)), RunOptions(path, ImageOptions(**images), shape or {}))
    return [list(sample.feeds.values()) for sample in inputs.samples({})], " ".join(inputs.assumed)


def noise_in(inputs, batch=1, **options):
    """Returns the variance of the data that `compare` fed, and its result.

    The second model's outputs are 1 higher than the first's, so the signal-to-noise ratio is that variance.
    """
    first, second = (build(lambda n, term=term: n.Add(n.input(batch, 3, 4, 6), term)) for term in (0.0, 1.0))
    result = bnfold.compare(first, second, inputs=inputs, **options)
    return 10 ** (result.outputs[0].snr_db / 10), result
