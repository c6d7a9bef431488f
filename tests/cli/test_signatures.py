"""The public functions list their keywords, as `help` and a caller see them."""

import inspect

import pytest

import bnfold
from bnfold.comparison.options import CompareOptions
from bnfold.fusion.options import FoldOptions
from bnfold.options import declared_options
from bnfold.quantization.options import QuantizeOptions
from bnfold.verification.options import VerifyOptions


@pytest.mark.parametrize(
    ("name", "groups", "added", "absent"),
    [
        ("fuse", [FoldOptions, VerifyOptions], {"verify", "dry_run"}, set()),
        ("verify", [VerifyOptions], set(), set()),
        ("compare", [CompareOptions], set(), set()),
        ("quantize", [QuantizeOptions], set(), {"runs", "seed"}),
    ],
)
def test_each_option_is_a_keyword(name, groups, added, absent):
    _, _, *keywords = inspect.signature(getattr(bnfold, name)).parameters.values()
    options = {option.name for group in groups for _, option in declared_options(group)}
    assert {keyword.name for keyword in keywords} == (options - absent) | added | {"report", "progress"}
    assert {keyword.kind for keyword in keywords} == {inspect.Parameter.KEYWORD_ONLY}


def test_a_keyword_shows_its_type_and_its_default():
    shown = str(inspect.signature(bnfold.compare))
    assert all(part in shown for part in ("inputs: 'Data | None' = None", "runs: int = 1", "input_check: bool = True"))
    defaults = {name: keyword.default for name, keyword in inspect.signature(bnfold.fuse).parameters.items()}
    assert [defaults[name] for name in ("target", "shape", "report", "progress")] == ["onnx", None, (), None]


@pytest.mark.parametrize("keyword", ["min_snrr", "seed", "is_one_of_several"])
def test_an_unknown_keyword_is_a_type_error(keyword):
    with pytest.raises(TypeError, match=f"quantize.. got an unexpected keyword argument '{keyword}'"):
        bnfold.quantize("model.onnx", **{keyword: 1})
