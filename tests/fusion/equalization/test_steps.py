"""Each step of equalization on a small network, against brute force."""

import itertools

import numpy as np
import pytest

from bnfold.fusion.equalization import limits, noise, rounding, statistics
from bnfold.fusion.equalization.matrices import strongest
from bnfold.fusion.equalization.sensitivity import sensitivities
from bnfold.fusion.equalization.solver import Solver
from bnfold.fusion.equalization.ties import connected, find_network
from bnfold.fusion.rewriting.view import View
from bnfold.graph.analysis.ranges import ValueRanges
from bnfold.graph.index import Index
from bnfold.graph.io.read import load
from tests.helpers.nets import build, constants, run
from tests.helpers.pairs import fused, input_of, scaled

SAMPLES = 40_000
NOISE = np.random.default_rng(0).standard_normal((SAMPLES, 5), np.float32)


def view_of(model):
    return View(Index(load(model)), ())


def two_layers(n):
    first = n.Gemm(n.input("n", 5), n.normal(5, 3) * np.float32([3, 1, 0.05]), np.float32([-2, 0.5, 0.02]))
    return n.Gemm(n.Relu(first), n.normal(3, 4) * np.float32([[0.5], [1], [30]]))


@pytest.fixture
def small():
    model = build(two_layers)
    network = find_network(view_of(model), False)
    return model, network, statistics.predict(network, {})


def test_tied_channels_are_those_that_a_search_reaches():
    pairs = np.random.default_rng(0).integers(0, 60, (2, 45))
    reach = np.eye(60, dtype=int)
    reach[pairs[0], pairs[1]] = reach[pairs[1], pairs[0]] = 1
    for _ in range(6):
        reach = np.sign(reach @ reach)
    groups = connected(60, *pairs)
    assert groups[0] == 0 and np.array_equal(groups[:, None] == groups, reach)


def test_predicted_statistics_match_samples(small):
    model, network, predicted = small
    for name in (node.output[0] for node in model.graph.node[:2]):
        (values,), channels = run(model, {"x1": NOISE}, [name]), network.tensors[name].ravel()
        np.testing.assert_allclose(np.sqrt(predicted.variance[channels]), values.std(0), rtol=0.1)
        assert (np.abs(predicted.mean[channels] - values.mean(0)) < 0.03 * values.std(0)).all()


def test_a_normalization_records_the_values_behind_it():
    mean, var = np.float32([1, -2, 0, 3, 0]), np.float32([4, 1, 0.01, 1e-5, 9])
    model = build(lambda n: n.bn(n.input("n", 5), 5, gamma=[-2, 1, 3, 1, 0.1], mean=mean, var=var))
    (values,) = run(model, {"x1": NOISE * np.sqrt(var) + mean})
    (recorded,) = statistics.recorded_by_normalizations(view_of(model)).values()
    np.testing.assert_allclose(recorded.mean.ravel(), values.mean(0), atol=0.04)
    np.testing.assert_allclose(recorded.deviation.ravel(), values.std(0), rtol=0.02)


def test_sensitivity_matches_a_nudge_of_each_channel(small):
    model, network, predicted = small
    (plain,), bias = run(model, {"x1": NOISE}), input_of(model, "Gemm", 2)
    nudges = 0.01 * constants(model)[bias]
    moved = [run(scaled(model, bias, channel, 1.01), {"x1": NOISE})[0] - plain for channel in range(3)]
    measured = np.square(moved).mean(1).sum(1) / nudges**2 / predicted.variance[network.layers[1].outputs].sum()
    np.testing.assert_allclose(sensitivities(network, predicted)[network.layers[0].outputs], measured, rtol=0.1)


def test_the_strongest_entries_hold_the_peak_of_each_row_and_column():
    rng = np.random.default_rng(0)
    weights, before, after = rng.standard_normal((2, 3, 5, 4)), rng.lognormal(0, 2, 10), rng.lognormal(0, 2, 6)
    dense = np.zeros((6, 10))
    for group, row, column in np.ndindex(2, 3, 5):
        dense[3 * group + row, 5 * group + column] = np.abs(weights[group, row, column]).max()
    entries, sparse = strongest(weights, before, after), np.zeros((6, 10))
    sparse[entries.outputs, entries.inputs] = entries.magnitudes
    for axis in (0, 1):
        assert np.array_equal(*((maxima * after[:, None] / before).max(axis) for maxima in (dense, sparse)))


def brute_noise(model, network, predicted, scales):
    """Every quantized tensor's step^2 / 12, times its effect on the output, one value at a time."""
    harm, total = sensitivities(network, predicted), 0
    hidden = dict(zip(network.layers[0].outputs, scales, strict=True)) | dict(
        zip(network.layers[1].inputs, scales, strict=True)
    )
    for nth, layer in enumerate(network.layers):
        weights = constants(model)[input_of(model, "Gemm", nth=nth)]
        places = list(itertools.product(enumerate(layer.inputs), enumerate(layer.outputs)))
        step = (
            max(abs(weights[i, o]) * hidden.get(out, 1) / hidden.get(into, 1) for (i, into), (o, out) in places) / 127
        )
        for (_, into), (_, out) in places:
            energy = predicted.variance[into] + 5 * predicted.mean[into] ** 2
            total += step**2 / 12 * energy * hidden.get(into, 1) ** 2 * harm[out] / hidden.get(out, 1) ** 2
    for channels in (network.layers[1].inputs, network.layers[1].outputs):
        channel_scales = np.array([hidden.get(channel, 1) for channel in channels])
        values = predicted.values[channels] * channel_scales[:, None]
        total += ((values.max() - min(values.min(), 0)) / 255) ** 2 / 12 * (harm[channels] / channel_scales**2).sum()
    return total


def test_the_solver_finds_the_least_noise_of_a_grid(small):
    _, network, predicted = small
    solver, free = Solver(network, predicted, sensitivities(network, predicted)), np.arange(network.scale_count) > 0
    solver.solve(noise.ScaleLimits(-9.0 * free, 9.0 * free), set(), rounds=2)
    found = brute_noise(*small, np.exp(solver.logs[network.scale_of[network.layers[0].outputs]]))
    grid = itertools.product([1], np.geomspace(0.3, 10, 20), np.geomspace(3, 300, 25))
    assert found < 1.03 * min(brute_noise(*small, scales) for scales in grid) < brute_noise(*small, [1, 1, 1]) / 50


def test_the_noise_and_its_slopes(small):
    _, network, predicted = small
    harm, logs = sensitivities(network, predicted), np.array([0, 0.3, -1, 0.7])
    scales = np.exp(logs)[network.scale_of]
    terms = [noise.activation_term(channels, predicted, harm) for channels in network.quantized]
    for layer in network.layers:
        entries = strongest(layer.matrix.read(), scales[layer.inputs], scales[layer.outputs])
        terms.append(noise.weight_term(layer, entries, predicted, harm))
    function = noise.NoiseModel(network, terms)
    values, up, down = function.at(logs)
    assert values.sum() == pytest.approx(brute_noise(*small, scales[network.layers[0].outputs]), rel=0.1)
    slopes = [(function.at(logs + step)[0].sum() - values.sum()) / 1e-7 for step in 1e-7 * np.eye(4)]
    np.testing.assert_allclose(2 * (down - up)[1:], slopes[1:], rtol=1e-3)


def test_the_cost_of_rounding_matches_samples():
    rng = np.random.default_rng(0)
    weights, mean, variance = rng.uniform(-9, 9, (1, 3, 2, 4)), np.array([1.0, -0.3]), np.array([0.5, 2.0])
    alike, independent = rng.standard_normal((SAMPLES, 2, 1)), rng.standard_normal((SAMPLES, 2, 4))
    inputs = mean[:, None] + np.sqrt(variance[:, None] / 2) * (alike + independent)
    errors = np.einsum("oik,nik->no", np.rint(weights[0] * 0.9) / 0.9 - weights[0], inputs)
    np.testing.assert_allclose(
        rounding.rounding_costs(weights, np.array([0.9, 0.8]), mean, variance)[0].ravel(),
        np.square(errors).mean(0),
        rtol=0.05,
    )


def test_snapping_finds_the_shrink_that_puts_a_channel_on_the_grid():
    weights = np.float32([[127, 30, -8], np.array([40, -17, 93]) / 0.85]).T
    network = find_network(
        view_of(build(lambda n: n.Gemm(n.Relu(n.Gemm(n.input(1, 3), weights)), n.normal(2, 2)))), False
    )
    wide, fixed = noise.ScaleLimits(np.full(3, -9.0), np.full(3, 9.0)), np.zeros(3, bool)
    logs = rounding.with_best_rounding(network, np.zeros(3), wide, statistics.predict(network, {}), fixed)
    np.testing.assert_allclose(np.exp(logs), [1, 1, 0.85], rtol=1e-3)


@pytest.mark.parametrize("pads", [0, 1])
def test_bounds_are_those_of_the_corners(pads):
    model = build(lambda n: n.conv(n.Clip(n.input("n", 2, 2), 1.0, 6.0), (2, 3), kernel=(2,), pads=[pads] * 2))
    corners = np.float32(list(itertools.product([1, 6], repeat=4))).reshape(-1, 2, 2)
    (values,), view = run(model, {"x1": corners}), view_of(model)
    low, high = map(np.ravel, ValueRanges(view.index, view.constants).of(view.index.root, model.graph.output[0].name))
    assert (low <= values.min((0, 2)) + 1e-5).all() and (high >= values.max((0, 2)) - 1e-5).all()
    assert pads or np.allclose([low, high], [values.min((0, 2)), values.max((0, 2))], atol=1e-5)


@pytest.mark.parametrize("colours", [3, 8])
def test_neighbouring_weights_of_an_image_layer_add_up_to_its_peak_at_most(colours):
    model = build(lambda n: n.conv(n.Relu(n.conv(channels=(colours, 32), kernel=(2, 2))), (32, 4)))
    model = fused(model, equalize=True)
    rows = constants(model)[input_of(model, "Conv")].transpose(0, 2, 3, 1).reshape(32, -1)
    assert (np.abs(rows[:, ::2] + rows[:, 1::2]).max() <= 1.011 * np.abs(rows).max()) == (colours == 3)


def test_a_pinned_image_layer_stays_pinned():
    for seed in range(20):
        # Signs that alternate let any row hold the layer's peak.
        model = build(lambda n: n.Conv(n.input(1, 2, 4), n.positive(4, 2, 2) * np.float32([[1], [-1]])), seed=seed)
        network, pinned = find_network(view_of(model), False), noise.ScaleLimits(np.zeros(1), np.zeros(1))
        assert not np.any(limits.below_saturation(network, np.zeros(1), pinned))


def test_statistics_take_neighbouring_pixels_as_alike():
    model = build(lambda n: n.Conv(n.input("n", 1, 4), np.float32([[[1, 1, 1, 1]], [[1, -1, 1, -1]]])))
    network = find_network(view_of(model), False)
    (values,) = run(model, {"x1": (NOISE[:, None, :4] + NOISE[:, None, 4:]) / np.float32(2**0.5)})
    predicted = statistics.predict(network, {}).variance[network.layers[0].outputs]
    np.testing.assert_allclose(predicted, values.var(0).ravel(), rtol=0.1)


@np.errstate(divide="ignore")
def test_the_limits_leave_room_in_the_type():
    weights, bias = np.float16([[1, 1, 1, 2**-12]]), np.float16([0, -5000, 200, 0])
    view = view_of(
        build(lambda n: n.Gemm(n.Relu(n.Gemm(n.input(1, 1), weights, bias)), n.positive(4, 1)), dtype=np.float16)
    )
    predicted = statistics.predict(network := find_network(view, False), {})
    entries = Solver(network, predicted, sensitivities(network, predicted)).entries
    low, high = np.exp(limits.within_types(view, network, limits.element_types(view, network), predicted, entries))
    # Pinned; float16's span; a bias that is large already; 64 times the predicted values; the span again.
    np.testing.assert_allclose(high, [1, 32, 1, 65504 / 64 / 206, 32], rtol=0.01)
    assert 2**-12 * low[4] >= np.finfo(np.float16).smallest_normal
