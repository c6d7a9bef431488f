"""Runs `verify` in a child process, and works out what a crash there means."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bnfold.options import Progress, RunOptions
from bnfold.runtime.process import Child, CrashError
from bnfold.sources import Source, with_fused
from bnfold.verification.options import VerifyOptions
from bnfold.verification.result import VerifyResult


def verify(original: Source, fused: "Source | None", options: VerifyOptions, progress: Progress) -> VerifyResult:
    """Verify two models in a new child process."""
    with verifying_child(progress) as child, with_fused(original, fused) as paths:
        return verify_in(child, *paths, options)


def verifying_child(progress: Progress) -> Child:
    """A child process that imports the verification code in advance."""
    return Child(progress, preload="bnfold.verification.steps")


def verify_in(child: Child, original: Path, other: Path, options: VerifyOptions) -> VerifyResult:
    """Verify two files in the given child process.

    If onnxruntime crashes on the second model alone, that is a mismatch. After any other crash in onnxruntime, the
    models are tried again on onnx's reference evaluator.
    """
    try:
        return child.call(_verify_files, [original, other], options, True)
    except CrashError as crash:
        if crash.in_runtime:
            if _runs_alone(child, other, options.run) is None and _runs_alone(child, original, options.run):
                return VerifyResult("mismatch", f"the original runs, but on the second model {crash}")
            with suppress(CrashError):  # onnx's reference evaluator may be able to run them
                result = child.call(_verify_files, [original, other], options, False)
                return replace(result, warnings=(str(crash), *result.warnings))
        return VerifyResult("unverified", f"{crash}; {options.hint}")


def _runs_alone(child: Child, path: Path, options: RunOptions) -> bool | None:
    """Whether onnxruntime runs one model by itself. None if it crashes on it."""
    try:
        return child.call(_run_alone, path, options)
    except CrashError as crash:
        return None if crash.in_runtime else False


def _verify_files(progress: Progress, paths: list[Path], options: VerifyOptions, use_runtime: bool) -> VerifyResult:
    from bnfold.verification.steps import verify_files  # only the child imports onnxruntime

    return verify_files(progress, paths, options, use_runtime)


def _run_alone(_: Progress, path: Path, options: RunOptions) -> bool:
    from bnfold.verification.steps import run_alone

    return run_alone(path, options)
