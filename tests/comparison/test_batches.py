"""A batch is sized by the tensors that the model makes from it."""

import numpy as np
from PIL import Image

import bnfold
from tests.helpers.int8 import features, normal
from tests.helpers.nets import build


def test_a_wide_network_gets_smaller_batches_than_a_narrow_one():
    x = normal(200, 3, 8, 8)
    narrow, wide = (build(lambda n, c=c: n.conv(n.input("batch", 3, 8, 8), channels=(3, c))) for c in (4, 1024))
    assert bnfold.compare(narrow, narrow, inputs=x).batches == 1
    result = bnfold.compare(wide, wide, inputs=x)
    assert result.input_shapes["x1"][0] * 1024 * 64 * 4 <= 1 << 22 and result.samples == 200


def pictures(folder, count):
    for number in range(count):
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (8, 8, 3), np.uint8)).save(
            folder / f"{number}.png"
        )
    return folder


def test_pictures_of_one_size_are_batched(tmp_path):
    result = bnfold.compare(build(features), build(features), inputs=pictures(tmp_path, 12))
    assert (result.batches, result.samples) == (1, 12)


def test_pictures_are_not_batched_where_they_would_affect_each_other(tmp_path):
    model = build(lambda n: n.Softmax(features(n), axis=0))
    assert bnfold.compare(model, model, inputs=pictures(tmp_path, 3)).batches == 3
