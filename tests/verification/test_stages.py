"""Verifying in many stages, with the next one running meanwhile, on weights that are mapped from the files."""

import gc
import mmap
import threading
import weakref

import numpy as np
import onnx
import pytest

from bnfold.runtime.runners import FileRunner
from bnfold.verification.change_checker import ChangeChecker
from bnfold.verification.threads import for_both_models, prefetched
from tests.helpers.nets import build
from tests.helpers.pairs import fused, input_of, scaled, verified


def wide_network(n):
    """Each layer has 1 MiB of weights, enough to be mapped."""
    x = n.input(1, 512, 3, 3)
    for _ in range(4):
        x = n.Relu(n.bn(n.conv(x, (512, 512)), 512))
    return x


@pytest.fixture(scope="module")
def models():
    model = build(wide_network)
    return model, fused(model)


@pytest.fixture(autouse=True)
def a_stage_for_each_layer(monkeypatch):
    monkeypatch.setattr("bnfold.verification.context.STAGE_BYTES", 1 << 20)
    monkeypatch.setattr("bnfold.verification.end_to_end.STAGE_BYTES", 1 << 20)


@pytest.mark.parametrize("layer", range(4))
def test_a_fault_in_any_stage_is_located(models, layer):
    original, right = models
    result = verified(original, scaled(right, input_of(right, "Conv", nth=layer), 511, 1.001), own_output=True)
    name = [node.name for node in right.graph.node if node.op_type == "Conv"][layer]
    assert [(change.node, change.channel) for change in result.changes if not change.passed] == [(name, 511)]


def with_a_loop(n):
    scalar, flag = np.array(0, np.int64), np.array(True)
    body = onnx.parser.parse_graph("body (int64 i, bool c, float[1,512,3,3] v) => (bool c, float[1,512,3,3] v) {}")
    return n.Loop(scalar + 2, flag, wide_network(n), body=body)


@pytest.mark.parametrize(
    ("make", "is_early"),
    [
        (wide_network, True),
        (with_a_loop, False),
        (lambda n: n.bn(n.conv(n.input(1, 4, 3, 3))), False),
        (lambda n: n.bn(n.conv(n.input(1, 1024, 33, 33), (1024, 512), (1, 1)), 512), False),
    ],
    ids=["several stages", "a Loop", "one stage", "a large input"],
)
def test_the_second_file_runs_beside_the_checks_only_if_that_pays_and_is_safe(make, is_early, monkeypatch):
    threads, outputs = [], FileRunner.outputs
    monkeypatch.setattr(FileRunner, "outputs", lambda *given: threads.append(threading.get_ident()) or outputs(*given))
    result = verified(model := build(make), fused(model))
    assert result.ok and result.outputs[0].error > 0
    assert [thread != threading.get_ident() for thread in threads] == [is_early]


def test_a_file_system_that_cannot_map_gives_the_same_result(models, monkeypatch):
    def refuse(*_, **__):
        raise OSError("No such device")

    mapped = verified(*models)
    monkeypatch.setattr(mmap, "mmap", refuse)
    assert verified(*models) == mapped and mapped.ok and len(mapped.changes) == 4


def test_no_file_stays_mapped_when_a_second_size_fails(monkeypatch, request):
    """Windows could not rename or delete it."""
    mappings, map_file = [], mmap.mmap

    def recorded(*arguments, **keywords):
        mappings.append(weakref.ref(mapping := map_file(*arguments, **keywords)))
        return mapping

    monkeypatch.setattr(mmap, "mmap", recorded)
    gc.disable()
    request.addfinalizer(gc.enable)
    model = build(lambda n: n.bn(n.Gemm(n.Reshape(n.input("batch", 512), [1, 512]), n.normal(512, 512)), 512))
    assert verified(model, fused(model)).ok
    assert mappings and not any(mapping() for mapping in mappings)


@pytest.mark.parametrize(("nbytes", "is_ahead"), [(1 << 10, True), (1 << 26, False)])
def test_only_a_small_stage_has_the_next_made_meanwhile(nbytes, is_ahead):
    values = {"x": np.broadcast_to(np.uint8(0), nbytes)}
    makers = list(prefetched((threading.current_thread() for _ in range(2)), lambda _: values))
    assert [maker is not threading.current_thread() for maker in makers] == [False, is_ahead]


@pytest.mark.parametrize(
    ("weight_bytes", "fed_bytes", "threads"), [(1 << 20, 8, 2), (1 << 10, 8, 1), (1 << 26, 8, 1), (1 << 20, 1 << 26, 1)]
)
def test_both_models_run_at_once_only_if_that_pays_and_memory_allows(weight_bytes, fed_bytes, threads):
    feeds = {"x": np.broadcast_to(np.uint8(0), fed_bytes)}
    results = for_both_models(lambda side: {"side": side, "thread": threading.get_ident()}, feeds, weight_bytes)
    assert [result["side"] for result in results] == [0, 1]
    assert len({result["thread"] for result in results}) == threads


def runs_only_on_32_pixels(n):
    """No input turns on the first channel that the last Conv reads."""
    x = n.Relu(n.Conv(n.input(1, 4, "height", "width"), n.normal(4, 4, 1, 1), np.float32([-1e3, 0, 0, 0])))
    x = n.Tanh(n.bn(n.conv(x)))
    for _ in range(3):
        x = n.Tanh(n.bn(n.conv(x)))
    return n.Reshape(x, [4 * 32 * 32])


def test_a_size_that_fails_in_a_later_stage_hides_no_fault():
    original = build(runs_only_on_32_pixels)
    right = fused(original)
    wrong = scaled(right, input_of(right, "Conv", nth=1), np.s_[:, 0], 2)
    assert list(verified(original, right, own_output=True).input_shapes.values()) == [(1, 4, 32, 32)]
    assert verified(original, wrong, own_output=True).status == "mismatch"


def test_after_one_size_fails_only_a_size_that_runs_is_checked(monkeypatch):
    sizes, check = [], ChangeChecker.check

    def noting(checker, real, must_run):
        sizes.extend(value.shape[-1] for value in real.values.values())
        return check(checker, real, must_run)

    monkeypatch.setattr(ChangeChecker, "check", noting)
    original = build(runs_only_on_32_pixels)
    assert verified(original, fused(original), own_output=True).ok
    assert sizes == [128, 32]
