"""Odd paths, and what Windows and macOS do by their documentation, injected here."""

import errno
import io
import os
import stat
import sys
from pathlib import Path

import onnx
import pytest

from bnfold.wording import command_line
from tests.helpers.nets import BN, build, operators

MODEL = build(lambda n: n.bn(n.conv(channels=(64, 64)), 64))


def test_a_loop_of_links(command, save, tmp_path):
    (tmp_path / "a").symlink_to("b")
    (tmp_path / "b").symlink_to("a")
    for output in ("a", "a/out.onnx"):
        ran = command("fuse", save(MODEL), "-o", output)
        assert (ran.code, ran.err) == (
            2,
            f"error: cannot write {output}: {os.strerror(errno.ELOOP)}; choose another place with -o\n",
        )


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_name_that_is_not_utf8(command, save, tmp_path):
    name = os.fsdecode(b"caf\xe9.onnx")
    assert command("fuse", save(MODEL), "-o", name, "--json").code == 0
    path = save(MODEL, "external.onnx", external=True).rename(name)
    before = set(tmp_path.iterdir())
    ran = command("fuse", path, "--json")
    assert (ran.code, "its name is not UTF-8" in ran.err, set(tmp_path.iterdir())) == (2, True, before)
    assert command("inspect", path, "--json").code == 0


@pytest.mark.parametrize(("number", "code"), [(errno.EINVAL, 0), (errno.EPIPE, 0), (errno.EIO, 2)])
def test_a_closed_pipe(command, save, monkeypatch, number, code):
    class Closed(io.StringIO):
        def write(self, _):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(sys, "stdout", Closed())
    assert command("inspect", save(MODEL)).code == code


@pytest.fixture
def windows(monkeypatch):
    """A read-only file can be neither replaced nor deleted. Returns the files that another program holds open."""
    locked = set()

    def guarded(function):
        def call(*paths, **options):
            target = Path(paths[-1])
            if target.name in locked or (target.exists() and not target.stat().st_mode & stat.S_IWRITE):
                raise PermissionError(errno.EACCES, "Access is denied")
            return function(*paths, **options)

        return call

    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    return locked


@pytest.mark.parametrize("is_locked", [False, True])
def test_a_read_only_output_on_windows(command, save, tmp_path, windows, is_locked):
    path, output = save(MODEL), save(MODEL, "out.onnx")
    output.chmod(0o444)
    windows.update([output.name] * is_locked)
    assert command("fuse", path, "-o", output, "--no-verify").code == 2 * is_locked
    assert (operators(onnx.load(output))[BN], stat.S_IMODE(output.stat().st_mode)) == (is_locked, 0o444)
    assert set(tmp_path.iterdir()) == {path, output}


def test_the_input_s_data_under_another_case_is_not_overwritten(command, save, tmp_path):
    """A hard link is a second name for one file, as another case is on macOS."""
    path = save(MODEL, external=True)
    (tmp_path / "MODEL.ONNX.DATA").hardlink_to(tmp_path / "model.onnx.data")
    ran = command("fuse", path, "-o", "MODEL.ONNX.DATA")
    assert (ran.code, "the model's own external data" in ran.err) == (2, True)


@pytest.mark.parametrize("ignores_case", [False, True])
def test_the_data_of_a_replaced_model_under_another_case(command, save, tmp_path, ignores_case):
    save(MODEL, "Out.onnx", external=True).rename("out.onnx")
    if ignores_case:
        (tmp_path / "out.onnx.data").hardlink_to(tmp_path / "Out.onnx.data")
    assert command("fuse", save(MODEL), "-o", "out.onnx", "--no-verify").code == 0
    assert [file.name for file in tmp_path.glob("*.data")] == ["Out.onnx.data"]


def test_the_input_s_data_under_another_case_is_not_deleted(command, save, tmp_path):
    save(MODEL, "out.onnx", external=True)
    path = save(MODEL, "OUT.ONNX", external=True).rename("model.onnx")
    (tmp_path / "out.onnx.data").unlink()
    (tmp_path / "out.onnx.data").hardlink_to(tmp_path / "OUT.ONNX.data")
    assert command("fuse", path, "-o", "out.onnx", "--no-verify").code == 0
    assert (tmp_path / "out.onnx.data").exists()


@pytest.mark.parametrize(
    ("word", "on_windows", "elsewhere"),
    [
        ("x=1,3", "x=1,3", "x=1,3"),
        (r"C:\data\m.onnx", r"C:\data\m.onnx", r"'C:\data\m.onnx'"),
        ("R&D", '"R&D"', "'R&D'"),
        ("my data\\", r'"my data\\"', r"'my data\'"),
        (r"a\"b", r'"a\\""b"', r"""'a\"b'"""),
        ("", '""', "''"),
    ],
)
def test_a_suggested_command_is_quoted_for_the_system_s_shell(word, on_windows, elsewhere, monkeypatch):
    for system, typed in (("win32", on_windows), ("linux", elsewhere)):
        monkeypatch.setattr(sys, "platform", system)
        assert command_line(["bnfold", word]) == f"bnfold {typed}"
