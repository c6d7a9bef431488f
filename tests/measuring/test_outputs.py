"""Outputs that join several quantities, and outputs whose rows come in the order of their scores."""

import numpy as np
import pytest

import bnfold
from tests.helpers.int8 import detector, features, normal, output_of, quantized, snr
from tests.helpers.nets import build
from tests.helpers.pairs import input_of, scaled

X = normal(32, 3, 8, 8)


def spans(result):
    return [(part.axis, part.start, part.stop) for part in result.outputs[0].parts]


def test_dead_scores_beside_boxes_fail_the_gate(command, save):
    model = build(detector)
    other = quantized(model, X)
    expected, actual = output_of(model, X), output_of(other, X)
    np.save("x.npy", X)
    ran = command("compare", save(model), save(other, "b.onnx"), "--inputs", "x.npy", "--min-snr", 15, "--json")
    (output,) = ran.json["outputs"]
    assert output["snr_db"] == pytest.approx(snr(expected, actual), abs=0.01) and output["snr_db"] > 25
    assert output["parts"] == [
        {"axis": 1, "start": a, "stop": b, "snr_db": pytest.approx(snr(expected[:, a:b], actual[:, a:b]), abs=0.01)}
        for a, b in ((4, 10), (0, 4))
    ]
    assert (ran.code, "[:, 4:10]" in ran.err, "add --sensitivity" in ran.err) == (1, True, True)


def test_parts_are_followed_through_reshape_and_transpose():
    model = build(lambda n: n.Transpose(n.Reshape(detector(n), [0, 10, 64]), perm=[0, 2, 1]))
    assert spans(bnfold.compare(model, quantized(model, X), inputs=X)) == [(2, 4, 10), (2, 0, 4)]


@pytest.mark.parametrize(("factor", "expected"), [(300, [(1, 0, 4), (1, 4, 10)]), (4, [])])
def test_without_a_concat_the_sizes_of_the_channels_show_the_parts(factor, expected):
    factors = np.float32([factor] * 4 + [1] * 6).reshape(-1, 1, 1)
    model = build(lambda n: n.Mul(n.Tanh(n.conv(features(n), channels=(8, 10))), factors))
    assert sorted(spans(bnfold.compare(model, model, inputs=X))) == expected


@pytest.mark.parametrize("activation", ["Softmax", "Sigmoid"])
def test_rare_classes_are_no_part_of_their_own(activation):
    def classifier(n):
        pooled = n.Flatten(n.GlobalAveragePool(features(n)))
        return getattr(n, activation)(n.Gemm(pooled, n.normal(8, 10), np.float32([0] * 5 + [-9] * 5)))

    model = build(classifier)
    result = bnfold.compare(model, quantized(model, X), inputs=X, min_snr=10)
    assert result.ok and not spans(result)


def ranked(n):
    rows = n.input(1, 40, 4)
    scores = n.MatMul(rows, n.normal(4))
    order = n.TopK(scores, [40], outputs=2)[1]
    return n.Gather(n.Mul(rows, n.positive(4)), n.Squeeze(order, [0]), axis=1)


def test_rows_that_swap_places_are_matched_and_rows_that_change_are_not_excused():
    model, x = build(ranked), normal(8, 40, 4)
    swapped = scaled(model, input_of(model, "MatMul"), 0, 1.05)
    assert snr(*([output_of(version, sample[None]) for sample in x] for version in (model, swapped)), axis=-1) < 15
    assert bnfold.compare(model, swapped, inputs=x, min_snr=25)
    saved = np.concatenate([output_of(swapped, sample[None]) for sample in x])
    assert bnfold.compare(model, inputs=x, outputs=saved, min_snr=100)
    assert not bnfold.compare(model, scaled(swapped, input_of(model, "Mul"), 0, 1.5), inputs=x, min_snr=20)


def detections(threshold):
    def make(n):
        rows = n.input(1, 20, 5)
        boxes, scores = n.Split(rows, [4, 1], axis=2, outputs=2)
        chosen = n.NonMaxSuppression(boxes, n.Transpose(scores, perm=[0, 2, 1]), [20], [1.0], [threshold])
        return n.Gather(n.Squeeze(rows, [0]), n.Gather(chosen, 2, axis=1))

    return build(make)


def test_two_empty_results_agree_and_a_lost_detection_does_not():
    x = np.abs(normal(8, 20, 5))
    result = bnfold.compare(detections(99.0), detections(98.0), inputs=x, min_snr=30)
    assert result.ok and "nothing was detected" in result.warnings[0]
    assert not bnfold.compare(detections(0.5), detections(99.0), inputs=x, min_snr=1)
    assert not bnfold.compare(detections(99.0), detections(0.5), inputs=x, min_snr=1)


@pytest.mark.parametrize(("quiet", "parts"), [([17], 0), ([0, 40, 63], 0), (range(56, 64), 2)])
def test_a_few_quiet_channels_among_many_are_no_part(quiet, parts):
    factors = np.ones((64, 1, 1), np.float32)
    factors[list(quiet)] = 1e-3
    model = build(lambda n: n.Mul(n.Tanh(n.conv(n.input("batch", 3, 8, 8), channels=(3, 64))), factors))
    assert len(spans(bnfold.compare(model, model, inputs=X))) == parts
