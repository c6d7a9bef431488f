"""Runs what the manual shows, and holds its tables to the code."""

import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields, is_dataclass
from importlib import import_module
from typing import get_args

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from bnfold.fusion.rewriting.reasons import HINTS, Code
from tests.helpers.manual import blocks, page
from tests.helpers.nets import ROOT, SAMPLES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def clone(tmp_path, monkeypatch):
    (tmp_path / "sample_models").mkdir()
    for path in SAMPLES:
        shutil.copy(path, tmp_path / "sample_models")
    monkeypatch.chdir(tmp_path)


def test_the_readme_shows_real_output(command):
    def portable(text):
        """Less what depends on the processor."""
        text = re.sub(r"(?m)^(Latency| +int8 is no faster).*\n", "", text).replace("\\", "/")
        return re.sub(r"error [\d.e+-]+|[\d.]+ dB|cosine [\d.]+|agrees [\d.]+|-> [\d,]+ bytes", "figure", text)

    steps = re.findall(r"^\$ (\w+) (.*)\n([^$]*)", "".join(blocks("README.md", "console")), re.MULTILINE)
    assert len(steps) > 3
    for program, line, shown in steps:
        if program == "python":
            subprocess.run([sys.executable, *shlex.split(line)], check=True)
        else:
            ran = command(*shlex.split(line))
            assert (ran.code, portable(ran.out)) == (0, portable(shown))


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
