"""What the child process imports, and what it leaves behind."""

import os
import shutil
import subprocess
import sys

import pytest

from bnfold.runtime.process import Child
from tests.helpers.nets import ROOT


def variable(_, name):
    return os.environ.get(name)


@pytest.mark.parametrize(("given", "expected"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_unless_the_user_chose(monkeypatch, given, expected):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", given or "")
    if given is None:
        monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.chdir(ROOT / "tests")
    with Child(lambda *_: None) as child:
        assert child.call(variable, "ORT_DISABLE_TELEMETRY") == expected


def test_a_run_leaves_nothing_in_the_home_folder(sample, tmp_path):
    (home := tmp_path / "home").mkdir()
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_", "CI", "GITHUB"))}
    subprocess.run([sys.executable, "-m", "bnfold", "fuse", sample()], env=kept | {"HOME": str(home)}, check=True)
    assert not list(home.iterdir())


def test_the_child_has_its_parents_bnfold_and_nothing_else_from_that_folder(tmp_path):
    shutil.copytree(ROOT / "bnfold", tmp_path / "bnfold", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "bnfold" / "where.py").write_text("def where(_):\n    import numpy\n    return __file__\n")
    (tmp_path / "numpy.py").write_text("raise SystemExit(9)")
    code = "from bnfold import where; from bnfold.runtime.process import Child; print(Child(print).call(where.where))"
    ran = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert ran.stdout.strip() == str(tmp_path / "bnfold" / "where.py")
