"""Implements --sensitivity: ranks the quantized tensors by the noise they cause, and tries the worst ones in float."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from math import inf

from bnfold.comparison.quantized_tensors import QdqModel, QuantizedTensor
from bnfold.comparison.result import CompareResult, FloatTrial, Sensitivity
from bnfold.errors import InputError
from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.model import Model
from bnfold.graph.proto import label, text
from bnfold.measuring.ranking import noise_by_tensor
from bnfold.measuring.reference import Reference
from bnfold.measuring.trials import NoiseMeter, Trials, worst_db
from bnfold.options import Progress, RunOptions
from bnfold.paths import before_equalizing
from bnfold.wording import counted, listed

_TENSORS_TRIED_IN_FLOAT = (0, 1, 3, 10)
# If removing all quantization gains less than this, most of the noise has another cause.
_EXPLAINED_DB = 3.0
# A group of tensors that causes less than this share of the noise is not split further.
_LEAST_SHARE = 0.005


class SensitivityAnalysis:
    """Finds which quantized tensors of the QDQ model `other` cause its output noise.

    The float values of its weights are looked up in `original`, and then in `versions`. Those are copies of the
    original with normalizations folded, since `other` may have been quantized from such a copy.
    """

    def __init__(self, original: Dataflow, other: Dataflow, versions: Iterable[Model]) -> None:
        self._original = original
        self._qdq = qdq = QdqModel(other, original, chain([original], map(Dataflow.of, versions)))
        self._estimated = [tensor for tensor in qdq.tensors if tensor.is_estimated]
        self._unmeasured = listed(f"the {text(node.op_type)} `{label(node)}`" for node in qdq.unmeasured)
        if not qdq.tensors:
            has = f"only {self._unmeasured}" if qdq.unmeasured else "none"
            cause = f"--sensitivity needs QuantizeLinear and DequantizeLinear pairs, and the second model has {has}"
            raise InputError(f"{cause}; quantize it in QDQ form, or leave the flag out")

    def added_to(
        self,
        result: CompareResult,
        references: Sequence[Reference],
        names: Mapping[str, str],
        run: RunOptions,
        progress: Progress,
    ) -> CompareResult:
        """Run the analysis, and return `result` with its findings added.

        `names` maps each tensor at which the output noise is measured to its name in the second model.
        """
        trials = Trials(self._qdq.float_flow, NoiseMeter(references), run.custom_ops, names)
        samples = sum(reference.batch.count for reference in references)
        noise = self._noise_by_tensor(trials, progress)
        ranked = _ranked(noise)

        def snr_db(in_float: int) -> float:
            progress(f"measuring with tensors in float: {counted(in_float, 'tensor')}")
            rounded = (tensor for tensor in ranked[in_float:] if not tensor.is_estimated)
            return worst_db(
                trials.against_the_original([rounding for tensor in rounded for rounding in tensor.roundings])
            )

        counts = sorted({min(count, len(ranked)) for count in _TENSORS_TRIED_IN_FLOAT})
        tried = [FloatTrial(count, snr_db(count), samples, _nodes_to_exclude(ranked[:count])) for count in counts]
        warnings = list(result.warnings)
        if self._unmeasured:
            warnings.append(f"the noise of {self._unmeasured} was not measured, and the shares leave it out")
        if self._estimated:
            warnings.append(
                f"the original lacks the float values of {counted(len(self._estimated), 'quantized weight')}, so their "
                "shares are estimates, and they stay quantized in the trials in float; either the quantizer "
                "adjusted them, as `bnfold quantize` does, or it was given a model other than ORIGINAL"
            )
        elif not self._unmeasured and (unrounded := snr_db(len(ranked))) < tried[0].snr_db + _EXPLAINED_DB < inf:
            warnings.append(
                f"with no tensor rounded, the second model still has only {unrounded:.1f} dB, so rounding is not the "
                "main cause; see the layers with the largest drops"
            )
        total = sum(noise.values()) or 1
        followers = [follower for tensor in ranked for follower in tensor.followers]
        shares = tuple(self._listed(tensor, noise.get(tensor, 0) / total) for tensor in (*ranked, *followers))
        unmeasured = tuple(map(label, self._qdq.unmeasured))
        return replace(
            result, sensitivity=shares, float_trials=tuple(tried), not_measured=unmeasured, warnings=tuple(warnings)
        )

    def _noise_by_tensor(self, trials: Trials, progress: Progress) -> dict[QuantizedTensor, float]:
        def report(activity: str, share_done: float = 0) -> None:
            progress(f"ranking the tensors by their noise: {activity}", share_done)

        def noise_of(tensors: Iterable[QuantizedTensor]) -> dict[QuantizedTensor, float]:
            roundings = {tensor: tensor.roundings for tensor in tensors}
            found = noise_by_tensor(trials, roundings, report, least_share=_LEAST_SHARE) if roundings else {}
            return {tensor: float(found[tensor].sum()) for tensor in roundings}

        noise = noise_of(tensor for tensor in self._qdq.tensors if not tensor.is_estimated)
        # A quantizer that adjusts weights makes their errors cancel, so random noise overestimates them. Cap the
        # estimates at the noise that those weights really cause together.
        of_all_estimated = float(trials.against_the_original([]).sum()) if self._estimated else 0
        return noise | _limited(noise_of(self._estimated), of_all_estimated)

    def _listed(self, tensor: QuantizedTensor, share: float) -> Sensitivity:
        node = label(tensor.steps[0].proto) if tensor.steps else text(tensor.name)
        return Sensitivity(text(self._original_name(tensor)), node, tensor.kind, share)

    def _original_name(self, tensor: QuantizedTensor) -> str:
        """The name that the original model has for a quantized tensor."""
        original = self._original
        if tensor.name in original.producers or tensor.name in original.stored:
            return tensor.name
        if tensor.kind == "weight" and tensor.steps and (reader := tensor.steps[0]).proto.name:
            # Folding renames a weight but keeps its layer's name, so find the weight through the layer.
            copies = tensor.roundings[0].copies
            for layer in (step for step in original.steps if step.proto.name == reader.proto.name):
                for old, new in zip(layer.reads, reader.reads, strict=False):
                    if new in copies and original.is_constant(old):
                        return old
        return before_equalizing(tensor.name)


def _limited(noise: dict[QuantizedTensor, float], most: float) -> dict[QuantizedTensor, float]:
    """Scale the noise values down so that they sum to at most `most`."""
    total = sum(noise.values())
    return {tensor: value * most / total for tensor, value in noise.items()} if total > most else noise


def _ranked(noise: dict[QuantizedTensor, float]) -> list[QuantizedTensor]:
    return sorted(noise, key=lambda tensor: -noise[tensor])


def _nodes_to_exclude(tensors: Iterable[QuantizedTensor]) -> tuple[str, ...]:
    """The names of the nodes that a quantizer must skip to leave these tensors in float."""
    members = (member for tensor in tensors for member in (tensor, *tensor.followers))
    return tuple(dict.fromkeys(label(step.proto) for member in members for step in member.steps))
