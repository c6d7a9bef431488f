"""Which axes hold the samples and the tokens, and which samples are copies of others."""

from collections import Counter

import numpy as np
import pytest

import bnfold
from bnfold.data import dataset, images
from bnfold.data.batch import Batch
from bnfold.data.copies import Sketches
from bnfold.options import ImageOptions, RunOptions
from bnfold.quantization.options import QuantizeOptions
from bnfold.quantization.steps import quantize_file
from tests.helpers.classifiers import pictures
from tests.helpers.int8 import features, normal, output_of, snr
from tests.helpers.nets import build, run
from tests.helpers.pairs import input_of, scaled

TOKENS = normal(32, 12, 16)
MASK = np.int64(np.arange(12) < np.random.default_rng(0).integers(4, 10, (32, 1)))
SENTENCES = {"x1": TOKENS, "attention_mask": MASK}


def taking_sentences(make, length="tokens"):
    def with_a_mask(n):
        x = n.input("batch", length, 16)
        n.input("batch", length, dtype=np.int64)
        n.inputs[1].name = "attention_mask"
        return make(n, x)

    return build(with_a_mask)


@pytest.mark.parametrize("length", ["tokens", 12])
def test_rows_that_are_as_many_as_the_tokens_are_no_padding(length):
    def make(n, x):
        return n.Reshape(n.MatMul(n.ReduceMean(x, axes=[1], keepdims=0), n.normal(16, 36)), [-1, 12, 3])

    model = taking_sentences(make, length)
    other = scaled(model, input_of(model, "MatMul"), np.s_[:, 30:], -5)
    (output,) = bnfold.compare(model, other, inputs=SENTENCES).outputs
    assert output.snr_db == pytest.approx(snr(*(run(version, SENTENCES)[0] for version in (model, other))), abs=0.2)


@pytest.mark.parametrize("length", ["tokens", 12])
@pytest.mark.parametrize("perm", [[0, 1, 2], [0, 2, 1], [1, 0, 2]])
def test_padding_is_left_out_wherever_the_token_axis_lies(length, perm):
    def make(n, x, error):
        y = n.Add(n.MatMul(x, n.normal(16, 12)), n.Mul(n.Relu(n.Slice(x, [0], [12], [2])), error))
        return n.Transpose(n.Reshape(y, [-1, 12, 12]) if length == 12 else y, perm=perm)

    model, other = (taking_sentences(lambda n, x, error=error: make(n, x, error), length) for error in (0.0, 1.0))
    only_at_padding = np.where(MASK[..., None], -np.abs(TOKENS), TOKENS)
    assert bnfold.compare(model, other, inputs=SENTENCES | {"x1": only_at_padding}).outputs[0].snr_db == np.inf
    assert bnfold.compare(model, other, inputs=SENTENCES).outputs[0].snr_db < 25


def test_repeats_are_cut_from_the_sample_axis_and_not_from_one_of_its_size():
    model = build(lambda n: n.Transpose(n.MatMul(n.input(4, 16), n.normal(16, 4))))
    other, x = scaled(model, input_of(model, "MatMul"), np.s_[:, 3], 1.5), normal(10, 16)
    filled = np.concatenate([x, x[:2]]).reshape(3, 4, 16)
    expected, actual = (
        np.hstack([output_of(version, batch) for batch in filled])[:, :10] for version in (model, other)
    )
    assert bnfold.compare(model, other, inputs=x).outputs[0].snr_db == pytest.approx(snr(expected, actual, 0), abs=0.01)


@pytest.mark.parametrize("size", [1, 2, 8])
def test_a_dynamic_batch_with_a_size_built_in_is_fed_that_size(size):
    model = build(lambda n: n.Gemm(n.Reshape(features(n), [size, 512]), n.normal(512, 4)))
    x = normal(67, 3, 8, 8)
    result = bnfold.quantize(model, inputs=x)
    assert f"runs only with a batch of {size}" in " ".join(result.comparison.assumed)
    assert result.calibration_samples + result.comparison.samples == 67
    assert bnfold.compare(model, result.model, inputs=x, min_snr=20).samples == 67
    assert bnfold.verify(model, model, inputs=x).ok


def test_a_fixed_batch_whose_samples_affect_each_other_stays_together():
    model = build(lambda n: n.Softmax(n.MatMul(n.input(8, 16), n.normal(16, 4, scale=0.1)), axis=0))
    result = bnfold.quantize(model, inputs=normal(24, 16), min_snr="none")
    assert (result.calibration_samples, result.comparison.samples) == (16, 8)
    with pytest.raises(bnfold.InputError, match="one batch that the model takes only as a whole"):
        bnfold.quantize(model, inputs=normal(8, 16))


def distinct(**inputs):
    sketches = Sketches()
    sketches.add(Batch(inputs, "", count=len(inputs["x"]), axes=dict.fromkeys(inputs, 0)))
    return len(sketches.distinct(keeps_near_copies=False))


def clips(scenes, noise, shape=(3, 16, 16), frames=16):
    return np.repeat(normal(scenes, *shape), frames, 0) + noise * normal(scenes * frames, *shape, seed=1)


RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (clips(4, 0.02), 4),
        (RANDOM.permutation(clips(4, 0.15)), 4),
        (clips(2, 0.1) + 100, 2),
        (clips(1, 0.02), 1),
        (clips(5, 0.02, shape=(16,)), 5),
        (clips(300, 0.02, frames=3), 300),
        (np.tile(RANDOM.integers(0, 500, (3, 12)), (10, 1)), 3),
    ],
    ids=["frames", "shuffled", "with an offset", "one scene", "vectors", "many", "sentences"],
)
def test_copies_and_near_copies_count_once(x, expected):
    assert distinct(x=x) == expected


@pytest.mark.parametrize(
    "x",
    [
        normal(1000, 3, 8, 8),
        clips(3, 0.5),
        clips(3, 0.2, shape=(16,)),
        normal(1000, 1),
        normal(1000, 2) + 290,
        normal(200, 300) * np.float32([1e6] + [1] * 299),
        normal(64, 3, 8, 8) * np.float32([1000] + [1] * 63).reshape(-1, 1, 1, 1),
        np.float32(RANDOM.random((64, 20000)) < 3e-4),
        normal(64, 20, 6) + np.float32([290, 1000, 0, 0, 5, -50]),
        30000 + RANDOM.integers(0, 50, (64, 12)),
    ],
    ids=["noise", "classes", "blobs", "one feature", "offset", "one large", "outlier", "sparse", "sensors", "tokens"],
)
def test_samples_that_only_resemble_each_other_all_count(x):
    assert distinct(x=x) >= 0.97 * len(x)


def test_short_padded_sentences_are_no_copies():
    mask = np.int64(np.arange(128) < RANDOM.choice([6, 6, 60, 70, 80], (100, 1)))
    assert distinct(x=RANDOM.integers(1, 30000, mask.shape) * mask, attention_mask=mask) == 100


def test_a_goal_needs_eight_distinct_samples():
    model, frames = build(features), clips(7, 0.02, (3, 8, 8))
    for call in (bnfold.quantize, lambda *given, **options: bnfold.compare(model, *given, min_snr=20, **options)):
        with pytest.raises(bnfold.InputError, match="112 samples of --inputs are copies or near copies of only 7"):
            call(model, inputs=frames)
        with pytest.raises(bnfold.InputError, match="gives only 7 samples"):
            call(model, inputs=frames[::16])
        assert call(model, inputs=frames, input_check=False).ok
    assert bnfold.compare(model, model, inputs=frames).ok
    assert bnfold.compare(model, model, inputs=clips(8, 0.02, (3, 8, 8)), min_snr=20).ok


def test_no_held_out_sample_is_a_copy_of_one_that_calibrates():
    model, fresh = build(lambda n: n.Gemm(n.Flatten(features(n)), n.normal(512, 4))), normal(256, 3, 8, 8, seed=2)
    result = bnfold.quantize(model, inputs=clips(32, 0.01, (3, 8, 8), frames=4), min_snr="none")
    assert (result.calibration_samples, result.comparison.samples) == (24, 8)
    assert "left out 96 of the 128 samples" in result.comparison.assumed[0]
    assert result.comparison.worst_snr_db < snr(output_of(model, fresh), output_of(result.model, fresh)) + 2


@pytest.mark.parametrize("flag", [{"pixels": "unit"}, {"mean": 0.5}, {"std": 2}, {"bgr": True}, {"resize": "crop"}])
def test_a_flag_for_pictures_is_refused_with_arrays(flag):
    with pytest.raises(bnfold.InputError, match=f"arrays, .* --{next(iter(flag))} would have no effect"):
        bnfold.quantize(build(features), inputs=normal(64, 3, 8, 8), **flag)


@pytest.mark.parametrize(("pictures_in_memory", "most_decodes"), [(32, 1), (26, 2)])
def test_quantize_decodes_a_picture_again_only_if_not_all_fit(
    tmp_path, monkeypatch, save, pictures_in_memory, most_decodes
):
    monkeypatch.setattr(dataset, "_PICTURE_BYTES", pictures_in_memory * 8 * 8 * 4)
    decoded, decode = [], images._decoded
    monkeypatch.setattr(images, "_decoded", lambda path, *rest: decoded.append(path) or decode(path, *rest))
    pictures(tmp_path / "photos")
    options = QuantizeOptions(RunOptions(tmp_path / "photos", ImageOptions(pixels="unit")))
    assert quantize_file(lambda *_: None, save(build(features)), tmp_path / "int8.onnx", options).ok
    assert (len(set(decoded)), max(Counter(decoded).values())) == (32, most_decodes)
