"""What the child process imports, and what it leaves behind."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from bnfold.runtime.child import ask_parent
from bnfold.runtime.process import Child, CrashError, reusing_children
from tests.helpers.nets import ROOT


@pytest.fixture(autouse=True)
def outside_the_root(monkeypatch):
    """The child imports nothing from the current folder, and must import this module."""
    monkeypatch.chdir(ROOT / "tests")


def variable(_, name):
    return os.environ.get(name)


@pytest.mark.parametrize(("given", "expected"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_unless_the_user_chose(monkeypatch, given, expected):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", given or "")
    if given is None:
        monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    with Child(lambda *_: None) as child:
        assert child.call(variable, "ORT_DISABLE_TELEMETRY") == expected


def sum_of_answers(progress, *questions):
    progress("asking")
    return sum(map(ask_parent, questions)), os.getpid()


def crashing_after_a_question(_):
    os._exit(ask_parent(None))


def test_the_parent_answers_questions_in_the_middle_of_a_call():
    seen = []
    with Child(seen.append) as child:
        first, second = (child.call_and_answer(abs, sum_of_answers, -1, 2, number) for number in (-3, 4))
    assert (first[0], second[0], seen) == (6, 7, ["asking"] * 2) and first[1] == second[1]


def test_a_child_that_got_no_answer_serves_no_other_call():
    with reusing_children(), Child(lambda *_: None) as child:
        waiting = child.start()
        with pytest.raises(ZeroDivisionError):
            child.call_and_answer(lambda number: 1 / number, sum_of_answers, 0)
        assert waiting.poll() is not None
        assert child.call_and_answer(abs, sum_of_answers, -1)[0] == 1


def test_a_crash_after_an_answer_is_reported():
    with Child(lambda *_: None) as child, pytest.raises(CrashError, match="exit code 7"):
        child.call_and_answer(lambda _: 7, crashing_after_a_question)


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


def wait_for_file(_, path):
    deadline = time.monotonic() + 60
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return path.exists()


def test_the_parent_works_once_while_the_child_does(tmp_path):
    path = tmp_path / "made by the parent"
    with Child(lambda *_: None) as child:
        child.during_next_call(lambda: path.touch(exist_ok=False))
        assert not path.exists()
        assert child.call(wait_for_file, path) and child.call(wait_for_file, path)
