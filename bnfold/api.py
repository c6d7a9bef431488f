"""The public Python functions. Each builds its options from its keywords, and passes them to a CommandRunner."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack, cast

from bnfold.comparison.options import CompareOptions
from bnfold.comparison.result import CompareResult
from bnfold.errors import OutputError
from bnfold.fusion.options import FoldOptions, FuseOptions
from bnfold.fusion.result import FuseResult
from bnfold.keywords import CompareKeywords, FuseKeywords, QuantizeKeywords, VerifyKeywords, with_keywords
from bnfold.options import ImageOptions, as_paths, from_keywords
from bnfold.paths import PathLike, default_output
from bnfold.quantization.options import QuantizeOptions
from bnfold.quantization.result import QuantizeResult
from bnfold.report.files import write_failure
from bnfold.report.runs import Invocation, Run
from bnfold.runner import OUTPUT_SUFFIXES, CommandRunner
from bnfold.verification.options import VerifyOptions
from bnfold.verification.result import VerifyResult

if TYPE_CHECKING:
    from onnx import ModelProto

_Keywords = Mapping[str, Any]


@with_keywords(FoldOptions, VerifyOptions)
def fuse(
    model: "PathLike | ModelProto",
    output: PathLike | None = None,
    *,
    verify: bool = True,
    dry_run: bool = False,
    **keywords: Unpack[FuseKeywords],
) -> FuseResult:
    """Fold, verify and write, as `bnfold fuse` does; with `dry_run`, only report, as `bnfold inspect` does.

    A path is written to `output`, by default `NAME.fused.onnx` beside it. A ModelProto is left unchanged: the
    fused one is the result's `model`, and is written only if `output` is given.

    Raises InputError or OutputError, or RejectedError if the result differs, can't be verified or fails a gate.
    """
    given = dict(keywords)
    verifies = verify and not dry_run
    if given.get("inputs") is not None and not verifies:  # nothing reads the data
        given |= {"inputs": None, **vars(ImageOptions())}

    def options_from(values: _Keywords) -> FuseOptions:
        check = replace(from_keywords(VerifyOptions, values), own_output=True)
        return FuseOptions(from_keywords(FoldOptions, values), check if verifies else None, dry_run)

    return cast(FuseResult, _run("inspect" if dry_run else "fuse", model, output, given, options_from))


@with_keywords(VerifyOptions)
def verify(
    original: "PathLike | ModelProto", fused: "PathLike | ModelProto | None" = None, **keywords: Unpack[VerifyKeywords]
) -> VerifyResult:
    """Check that two models compute the same. `fused` defaults to where `fuse` writes by default.

    A difference is a result whose `ok` is false, not an error. Raises InputError for an unusable model or option.
    """
    return cast(VerifyResult, _run("verify", original, fused, keywords, partial(from_keywords, VerifyOptions)))


@with_keywords(CompareOptions)
def compare(
    original: "PathLike | ModelProto", other: "PathLike | ModelProto | None" = None, **keywords: Unpack[CompareKeywords]
) -> CompareResult:
    """Measure how close a model that is meant to be lossy, such as a quantized one, is to its original.

    In place of `other`, `outputs` gives the results that another runtime computed from `inputs`.
    A missed goal is a result whose `ok` is false. Raises InputError for an unusable model or option.
    """
    return cast(CompareResult, _run("compare", original, other, keywords, partial(from_keywords, CompareOptions)))


@with_keywords(QuantizeOptions)
def quantize(
    model: "PathLike | ModelProto",
    output: PathLike | None = None,
    *,
    min_snr: float | Literal["none"] | None = None,
    **keywords: Unpack[QuantizeKeywords],
) -> QuantizeResult:
    """Make the fastest int8 model that meets the goals on `inputs`, in the target, as `bnfold quantize` does.

    A path is written to `output`, by default `NAME.int8.onnx` beside it. A ModelProto is left unchanged: the
    quantized one is the result's `model`, and is written only if `output` is given.

    Raises InputError or OutputError, or RejectedError if a goal can't be met or the result can't be measured.
    """

    def options_from(values: _Keywords) -> QuantizeOptions:
        return from_keywords(QuantizeOptions, values).with_min_snr(min_snr)

    return cast(QuantizeResult, _run("quantize", model, output, keywords, options_from))


def _run(command: str, first: Any, second: Any, keywords: _Keywords, options_from: Callable[[_Keywords], Any]) -> Any:
    """Runs a command for a public function, and writes its reports, even if it raises.

    `first` is the model. `second` is the other model for `verify` and `compare`, and otherwise the output's path.
    """
    models = [first, second] if command in ("verify", "compare") and second is not None else [first]
    names = [str(model) if _is_path(model) else "a ModelProto" for model in models]
    paths = [Path(model) for model in models if _is_path(model)]
    outputs = {}
    if command in OUTPUT_SUFFIXES and (second is not None or paths):
        source = paths[0] if paths else Path(os.devnull)
        outputs[source] = default_output(source, OUTPUT_SUFFIXES[command]) if second is None else Path(second)
    reports = as_paths(keywords.get("report", ()))
    progress = keywords.get("progress") or (lambda _: None)
    line = f"bnfold.{'fuse' if command == 'inspect' else command}()"
    runner = None
    try:
        with _with_data_in_files(keywords) as values:
            runner = CommandRunner(command, line, options_from(values), reports)
            runner.check(paths, outputs)
            result = runner.result_of(first, second, lambda activity, _=0: progress(activity))
    except BaseException as error:
        named = [*paths, *outputs.values()]
        if runner:
            runner.write_failure(runner.described(names, error), named)
        else:
            write_failure(reports, Invocation(command, line), Run.of_error(names, error), named)
        raise
    runner.runs.append(runner.described(names, result))
    if failures := runner.write_reports():
        raise OutputError(failures[0])
    return result


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


@contextmanager
def _with_data_in_files(keywords: _Keywords) -> Iterator[dict[str, Any]]:
    """Saves the arrays among the keywords in temporary files, since the child process reads files."""
    with ExitStack() as stack:
        changed = dict(keywords)
        for name in ("inputs", "outputs"):
            if isinstance(data := keywords.get(name), str | os.PathLike):
                changed[name] = Path(data)
            elif data is not None:
                from bnfold.data.spool import spooled

                changed |= {name: stack.enter_context(spooled(data, name)), f"{name}_are_from_memory": True}
        yield changed
