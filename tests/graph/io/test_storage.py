"""External data, and the promise that nothing is lost whatever stops a run."""

import builtins
import errno
import os
import subprocess
import sys
import tracemalloc
from itertools import count

import onnx
import pytest

import bnfold
from bnfold.graph.io import wire, write
from bnfold.runtime import process
from tests.helpers.nets import BN, ROOT, assert_equivalent, build, operators

posix_only = pytest.mark.skipif(os.name == "nt", reason="needs links, signals or permission bits")


def wide(seed=0):
    return build(lambda n: n.conv(n.Relu(n.bn(n.conv(channels=(64, 64), kernel=(3, 3)), 64)), (64, 64)), seed=seed)


def names(folder):
    return sorted(os.listdir(folder))


def test_the_output_keeps_the_storage_form_and_takes_turns_at_data_names(save, tmp_path):
    path = save(wide(), external=True)
    for data in ("model.fused.onnx.data", "model.fused.onnx.1.data", "model.fused.onnx.data"):
        result = bnfold.fuse(path)
        assert names(tmp_path) == sorted(["model.onnx", "model.onnx.data", "model.fused.onnx", data])
        assert result.output.stat().st_size < 2000
        assert_equivalent(wide(), onnx.load(result.output))
    bnfold.fuse(save(wide(), "single.onnx"), result.output, verify=False)
    assert not list(tmp_path.glob("model.fused.onnx.*"))


def test_an_untouched_model_with_external_data_is_equal(save):
    path = save(build(lambda n: n.padded_conv()), external=True)
    assert onnx.load(bnfold.fuse(path).output) == onnx.load(path)


def test_files_that_are_not_ours_are_left_alone(save, tmp_path):
    stranger = tmp_path / "out.onnx.data"
    stranger.write_bytes(b"not ours")
    save(wide(), "other.onnx", external=True).rename(tmp_path / "out.onnx")
    for _ in range(2):
        bnfold.fuse(save(wide(), "in/model.onnx", external=True), tmp_path / "out.onnx", verify=False)
    assert stranger.read_bytes() == b"not ours"
    assert (tmp_path / "other.onnx.data").exists()


def test_data_that_the_input_shares_with_the_old_output_stays(save, tmp_path):
    old = save(wide(), "out.onnx", external=True)
    (tmp_path / "copy.onnx").write_bytes(old.read_bytes())
    bnfold.fuse(tmp_path / "copy.onnx", old, verify=False)
    assert_equivalent(onnx.load(tmp_path / "copy.onnx"), onnx.load(old))


def test_a_name_that_the_old_output_refers_to_is_not_reused(save, tmp_path):
    save(wide(1), "out.onnx", external=True)
    (tmp_path / "out.onnx.data").unlink()
    bnfold.fuse(save(wide(), external=True), tmp_path / "out.onnx", verify=False)
    assert [path.name for path in tmp_path.glob("out.onnx.*")] == ["out.onnx.1.data"]


@pytest.mark.parametrize("external", [False, True])
def test_in_place(save, tmp_path, external):
    path = save(wide(), external=external)
    bnfold.fuse(path, path)
    assert_equivalent(wide(), onnx.load(path))
    assert names(tmp_path) == ["model.onnx", "model.onnx.1.data"][: 1 + external]


def test_the_inputs_data_is_never_the_output(save, tmp_path):
    with pytest.raises(bnfold.OutputError, match="own external data"):
        bnfold.fuse(save(wide(), external=True), tmp_path / "model.onnx.data")


def test_a_model_too_large_for_one_file_moves_to_external_data(save, monkeypatch):
    # The shared weights are copied, so the model grows.
    model = build(
        lambda n: [n.bn(n.Conv(x := n.input(1, 64, 2, 2), w := n.const(n.normal(64, 64, 1, 1))), 64), n.Conv(x, w)]
    )
    monkeypatch.setattr(wire, "PROTOBUF_LIMIT", model.ByteSize())
    result = bnfold.fuse(save(model))
    assert "external data" in result.warnings[0]
    assert result.output.stat().st_size < 2000
    assert_equivalent(model, onnx.load(result.output))


@posix_only
def test_a_hub_cache_of_links(save, tmp_path):
    snapshot = save(wide(), "snapshot/model.onnx", external=True).parent
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(list(snapshot.iterdir())):
        path.rename(tmp_path / "blobs" / str(number))
        path.symlink_to(f"../blobs/{number}")
    blobs = {path: path.read_bytes() for path in (tmp_path / "blobs").iterdir()}
    for target in (None, snapshot / "model.onnx"):
        assert_equivalent(wide(), onnx.load(bnfold.fuse(snapshot / "model.onnx", target).output))
    assert {path: path.read_bytes() for path in blobs} == blobs


@posix_only
def test_a_replaced_file_keeps_its_permissions(save):
    path = save(wide())
    path.chmod(0o640)
    assert bnfold.fuse(path, path, verify=False).output.stat().st_mode & 0o777 == 0o640


def test_weights_are_never_in_memory_whole(save):
    path = save(build(lambda n: n.bn(n.conv(channels=(1024, 1024), kernel=(2, 2)), 1024)))
    fuse = bnfold.fuse
    tracemalloc.start()
    try:
        assert fuse(path, verify=False).after.batch_normalizations == 0
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


def inject(patch, moment, fault):
    """Call `fault` at the given one of the moments before and after each step that touches the disk."""
    moments = count()

    def guarded(function):
        def call(*arguments):
            if next(moments) == moment:
                fault()
            result = function(*arguments)
            if function is replace and next(moments) == moment and fault is not full_disk:
                fault()
            return result

        return call

    class File:
        def __init__(self, *arguments):
            self.file = builtins.open(*arguments)  # noqa: SIM115
            self.write = guarded(self.file.write)

        def __getattr__(self, name):
            return getattr(self.file, name)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.file.close()

    replace = os.replace
    patch(write, "open", guarded(File))
    patch(write, "_WRITERS", 1)
    patch(os, "replace", guarded(replace))
    return moments


def full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def ctrl_c():
    raise KeyboardInterrupt


class Scene:
    """An input and an older output, and a check that the folder still holds the old state or the new one."""

    def __init__(self, save, folder, external, in_place):
        self.input = save(wide(), f"{folder}/model.onnx", external)
        self.output = self.input if in_place else save(wide(1), f"{folder}/out.onnx", external)
        self.old, self.files = onnx.load(self.output), names(self.input.parent)

    def is_new(self):
        found = onnx.load(self.output)
        if self.output != self.input:
            assert_equivalent(wide(), onnx.load(self.input), tolerance=0)
        if found != self.old:
            assert operators(found)[BN] == 0
            assert_equivalent(wide(), found)
        return found != self.old


@pytest.mark.parametrize("fault", [full_disk, ctrl_c])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("external", [False, True])
def test_a_fault_at_any_moment_loses_nothing(save, external, in_place, fault):
    for moment in count():
        scene = Scene(save, moment, external, in_place)
        with pytest.MonkeyPatch.context() as patcher:
            moments = inject(lambda *where: patcher.setattr(*where, raising=False), moment, fault)
            try:
                bnfold.fuse(scene.input, scene.output, verify=False)
            except (bnfold.OutputError, KeyboardInterrupt):
                assert scene.is_new() or names(scene.input.parent) == scene.files
            else:
                assert scene.is_new()
        assert not list(scene.input.parent.glob("*.tmp"))
        if next(moments) <= moment:
            break
    assert moment > 5


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("external", [False, True])
def test_a_kill_at_any_moment_loses_nothing(save, external, in_place):
    outcomes = []
    for moment in count():
        scene = Scene(save, moment, external, in_place)
        if (child := os.fork()) == 0:
            try:
                inject(setattr, moment, lambda: os._exit(9))
                bnfold.fuse(scene.input, scene.output, verify=False)
            finally:
                os._exit(0)
        killed = os.waitpid(child, 0)[1] != 0
        outcomes.append(scene.is_new())
        if not killed:
            break
    assert outcomes == sorted(outcomes)
    assert outcomes[-2:] == [True, True]
    assert outcomes.count(False) > 5


def test_a_read_only_folder(command, sample, monkeypatch):
    def denied(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(write, "open", denied, raising=False)  # permission bits don't stop root
    ran = command("fuse", sample())
    assert (ran.code, "Permission denied; choose another place with -o" in ran.err) == (2, True)


@pytest.mark.parametrize("stage", ["folding", "verifying"])
def test_ctrl_c_leaves_no_child_and_no_file(save, tmp_path, monkeypatch, stage):
    children, start = [], process.Child.start
    monkeypatch.setattr(process.Child, "start", lambda self: children.append(start(self)) or children[-1])
    path = save(wide(), external=True)
    with pytest.raises(KeyboardInterrupt):
        bnfold.fuse(path, progress=lambda text: text.startswith(stage) and ctrl_c())
    assert children[0].poll() is not None
    assert names(tmp_path) == ["model.onnx", "model.onnx.data"]


def test_the_child_ends_when_its_parent_is_gone():
    words = [
        sys.executable,
        "-c",
        "from bnfold.runtime.child import main; main(); raise SystemExit(1)",
        "bnfold.verification.steps",
    ]
    assert subprocess.run(words, stdin=subprocess.DEVNULL, timeout=60, cwd=ROOT).returncode == 0


def test_a_killed_child_is_reported(sample, monkeypatch):
    children, start = [], process.Child.start
    monkeypatch.setattr(process.Child, "start", lambda self: children.append(start(self)) or children[-1])
    with pytest.raises(bnfold.RejectedError, match="onnxruntime crashed") as raised:
        bnfold.fuse(sample(), runs=1000, progress=lambda text: text.startswith("verifying:") and children[-1].kill())
    assert raised.value.result.status == "unverified"
