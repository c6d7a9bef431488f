"""Runs what the manual shows, and holds its tables to the code."""

import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields, is_dataclass
from importlib import import_module
from math import inf
from typing import get_args

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from bnfold.fusion.rewriting.reasons import HINTS, Code
from tests.helpers.manual import blocks, page
from tests.helpers.nets import ROOT, SAMPLES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# How far another processor's rounding may move each kind of figure in the README's output.
TOLERANCES = {
    r"(?<=error )[\d.]+e-\d+": {"rel": 0.75},
    r"[\d.]+(?= dB)": {"abs": 1},
    r"(?<=cosine )[\d.]+": {"abs": 3e-4},
    r"(?<=agrees )[\d.]+": {"abs": 6.3},  # one of 16 samples
    r"(?<=-> )[\d,]+(?= bytes)": {"rel": 0.01},
    r"[\d.]+(?= times| ms)": {"abs": inf},  # timings depend on the machine's load
}
# On a busy machine, the int8 model may be timed as no faster, which adds this line.
SPEED_WARNING = re.compile(r"^Speed .*\n", re.MULTILINE)


@pytest.fixture(autouse=True)
def clone(tmp_path, monkeypatch):
    (tmp_path / "sample_models").mkdir()
    for path in SAMPLES:
        shutil.copy(path, tmp_path / "sample_models")
    monkeypatch.chdir(tmp_path)


def run_line(command, line):
    """Runs a line of a shell example, and returns what bnfold printed."""
    program, *words = shlex.split(line)
    if program == "python":
        subprocess.run([sys.executable, *words], check=True)
        return ""
    ran = command(*words)
    assert (program, ran.code) == ("bnfold", 0), ran.err
    return ran.out


def assert_same_output(printed, shown):
    """The words must be equal, and each figure within its tolerance."""
    printed, shown = (SPEED_WARNING.sub("", text).replace("\\", "/") for text in (printed, shown))
    for pattern, tolerance in TOLERANCES.items():
        found, wanted = ([float(n.replace(",", "")) for n in re.findall(pattern, text)] for text in (printed, shown))
        assert found == pytest.approx(wanted, **tolerance), printed
        printed, shown = (re.sub(pattern, "figure", text) for text in (printed, shown))
    assert printed == shown


def test_the_readme_shows_real_output(command):
    steps = re.findall(r"^\$ (.*)\n([^$]*)", "".join(blocks("README.md", "console")), re.MULTILINE)
    assert len(steps) > 3
    for line, shown in steps:
        assert_same_output(run_line(command, line), shown)


@pytest.mark.parametrize("path", PAGES[1:], ids=lambda path: path.stem)
def test_a_page_starts_with_an_example_that_runs(path, command):
    language, example = re.search(r"```(\w*)\n(.*?)```", page(path).partition("\n## ")[0], re.DOTALL).groups()
    # Python examples have their own test, and the Makefile's targets take minutes.
    if language != "python" and not example.startswith("make "):
        assert [run_line(command, line) for line in example.splitlines()][-1]


@pytest.mark.parametrize(
    "code", [pytest.param(code, id=path.stem) for path in PAGES for code in blocks(path, "python")]
)
def test_python_examples(code):
    assert "assert" in code
    try:
        exec(code, {})
    except LocalEntryNotFoundError:
        pytest.skip("the example's model can't be downloaded")


def test_every_reason_code_is_listed():
    table = page("docs/folds.md").partition("## Why a normalization stays")[2]
    assert re.findall(r"^\| `([a-z0-9-]+)` \|", table, re.MULTILINE) == list(get_args(Code))
    assert all(
        re.search(rf"^\| `{code}` .* \| {re.escape(HINTS[code])}", table, re.MULTILINE) for code in get_args(Code)
    )


def test_every_flag_and_json_key_is_listed(command):
    helps = "".join(
        command(name, "--help").out for name in ("fuse", "inspect", "verify", "compare", "quantize", "bench")
    )
    flags = set(re.findall(r"--[a-z][a-z-]+", helps)) - {"--help"}
    modules = [import_module(f"bnfold.{path.parent.name}.result") for path in ROOT.glob("bnfold/*/result.py")]
    classes = [value for module in modules for value in vars(module).values() if is_dataclass(value)]
    keys = {field.name for result in classes for field in fields(result)} - {"model"}
    assert {"--pixels", "--max-drop"} <= flags and {"int8_share", "median_ms"} <= keys
    for names, path in ((flags, "docs/commands.md"), (keys, "docs/reference.md")):
        assert {name for name in names if not re.search(rf"`{name}[` ]", page(path))} == set()


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\(([\w/-]+\.md)(?:#([\w-]+))?\)", page(path)):
        headings = re.findall(r"^#+ (.*)", page(path.parent / target), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]
