"""Verifies in a child process, and makes sense of a crash there. This is all of `check` that the parent runs."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bnfold.options import Settings
from bnfold.results import VerifyResult
from bnfold.runtime.process import Child, CrashError, Progress


def verifying_child(progress: Progress) -> Child:
    return Child("bnfold.verification.steps", progress)


def verify_in(child: Child, original: Path, other: Path, settings: Settings) -> VerifyResult:
    def verify(use_runtime: bool) -> VerifyResult:
        result: VerifyResult = child.call("verify_files", [original, other], settings, use_runtime)
        return result

    try:
        return verify(use_runtime=True)
    except CrashError as crash:
        if crash.in_runtime:
            if _runs_alone(child, other, settings) is None and _runs_alone(child, original, settings):
                return VerifyResult("mismatch", f"the original runs, and on the second model {crash}")
            with suppress(CrashError):  # the reference evaluator may manage
                result = verify(use_runtime=False)
                return replace(result, warnings=(str(crash), *result.warnings))
        return VerifyResult("unverified", f"{crash}; {settings.cures}")


def _runs_alone(child: Child, path: Path, settings: Settings) -> bool | None:
    """None if onnxruntime crashes on the model."""
    try:
        return bool(child.call("run_alone", path, settings))
    except CrashError as crash:
        return None if crash.in_runtime else False
