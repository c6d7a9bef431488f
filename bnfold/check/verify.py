"""Verifies two model files, and sums the evidence up in one result. This runs in the child process."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import numpy as np

from bnfold.check.interface import interface_changes, metadata_changes
from bnfold.check.judge import Verdict
from bnfold.check.trial import DoesNotRunError, Trial
from bnfold.inputs.generated import Inputs, NoInputsError, Shapes
from bnfold.model.functions import Functions
from bnfold.model.graph import Index
from bnfold.model.storage import Model, load
from bnfold.results import Comparison, Status, Unchecked, VerifyResult
from bnfold.runtime.engine import Engine
from bnfold.runtime.flow import Flow, paired_flows
from bnfold.settings import Settings

CURES = "give real data with --inputs, sizes with --shape or kernels with --custom-ops, or fuse with --no-verify"

Kind = TypeVar("Kind", bound=Verdict)


def verify_files(
    progress: Callable[[str], None], original: Path, fused: Path, settings: Settings, use_runtime: bool
) -> VerifyResult:
    models = [load(original), load(fused)]
    for model in models:
        Functions(model.proto).check_limits()
    protos = [model.proto for model in models]
    warnings = metadata_changes(*protos)
    if interface := interface_changes(*protos):
        message = f"the interface changed: {'; '.join(interface)}"
        return VerifyResult("mismatch", message, interface=tuple(interface), warnings=tuple(warnings))

    flows = paired_flows(models, [proto.graph for proto in protos])
    engine = Engine(settings.custom_ops, use_runtime)
    trial = Trial(engine, settings, progress)
    try:
        with np.errstate(all="ignore"):
            changes, outputs, shapes = _run(trial, flows, _inlined(models), settings)
    except NoInputsError as error:
        return VerifyResult("unverified", f"{error}; {CURES}", warnings=tuple(warnings))
    except DoesNotRunError as error:
        message = f"the original does not run on the given inputs: {error}; change --inputs or --shape"
        return VerifyResult("unverified", message, warnings=tuple(warnings))

    warnings += trial.warnings
    if engine.referenced_operators:
        warnings.append(f"onnx's reference evaluator, not onnxruntime, ran {', '.join(engine.referenced_operators)}")
    compared = tuple(each for each in changes if isinstance(each, Comparison))
    unchecked = tuple(each for each in changes if isinstance(each, Unchecked))
    status, message = _summary(compared, outputs, unchecked)
    return VerifyResult(status, message, compared, tuple(outputs), unchecked, (), tuple(warnings), shapes)


def _inlined(models: list[Model]) -> list[Flow] | None:
    """Both models without their functions, in which a change can be located. The calls are still compared as they
    are, so that a fault in the inlining itself, which folding shares, can't hide."""
    if not any(model.proto.functions for model in models):
        return None
    copies = [load(model.path or model.proto) for model in models]
    for copy in copies:
        Index(copy).inline_every_call()
    return paired_flows(copies, [copy.proto.graph for copy in copies])


def _run(
    trial: Trial, flows: list[Flow], inlined: list[Flow] | None, settings: Settings
) -> tuple[list[Verdict], list[Comparison], Shapes]:
    inputs = Inputs(flows[0], settings)

    def attempt(shapes: Shapes, must_run: bool) -> tuple[list[Verdict], list[Comparison], Shapes]:
        changes, outputs, used = [], [], {}
        for feeds in inputs.feeds(shapes):
            verdicts, compared = trial.run(flows, feeds, must_run)
            inner = trial.changes(inlined, feeds) if inlined and verdicts else []
            # A call that can't be run as a whole is covered by the verdicts on its parts.
            changes.append(inner + [each for each in verdicts if not inner or isinstance(each, Comparison)])
            outputs.append(compared)
            used = {name: np.shape(value) for name, value in feeds.items()}
        return _worst_of_runs(changes), _worst_of_runs(outputs), used

    candidates, chosen_by_user = inputs.candidates(), bool(settings.inputs or settings.shape)
    for shapes in candidates if chosen_by_user or len(candidates) > 1 else ():
        try:
            return attempt(shapes, must_run=True)
        except DoesNotRunError:
            if chosen_by_user and shapes is candidates[-1]:
                raise
    # The changes can still be checked one by one, on values of their own.
    return attempt(candidates[0], must_run=False)


def _worst_of_runs(runs: Iterable[list[Kind]]) -> list[Kind]:
    """For each tensor its worst comparison; it stays unchecked only if no run had one."""
    worst: dict[tuple[str, str, int], Kind] = {}
    for verdicts in runs:
        seen: dict[tuple[str, str], int] = {}
        for verdict in verdicts:
            # The two branches of an If may use the same names.
            key = verdict.tensor, verdict.node
            seen[key] = seen.get(key, 0) + 1
            worst[*key, seen[key]] = max(worst.get((*key, seen[key]), verdict), verdict, key=_severity)
    return list(worst.values())


def _severity(verdict: Verdict) -> tuple[int, float]:
    return (-1, 0) if isinstance(verdict, Unchecked) else (not verdict.passed, verdict.error)


def _summary(
    changes: tuple[Comparison, ...], outputs: list[Comparison], unchecked: tuple[Unchecked, ...]
) -> tuple[Status, str]:
    if first := next((each for each in (*changes, *outputs) if not each.passed), None):
        channel = "" if first.channel is None else f", channel {first.channel}"
        return "mismatch", (
            f"the models differ, first at the {first.op_type} `{first.node}` (tensor `{first.tensor}`{channel}): "
            f"error {first.error:.2g}, tolerance {first.tolerance:.2g}{f'; {first.note}' if first.note else ''}"
        )
    if unchecked:
        others = f" and {len(unchecked) - 1} more" if len(unchecked) > 1 else ""
        return (
            "unverified",
            f"the change at `{unchecked[0].node}`{others} could not be checked: {unchecked[0].reason}; {CURES}",
        )
    return "ok", "the models are equivalent" if changes else "the models have the same operators and weights"
