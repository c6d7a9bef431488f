"""The options of `quantize`."""

# ruff: noqa: RUF009 (`option` returns a field)

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf

from bnfold.errors import UsageError
from bnfold.measuring.options import DEFAULT_MIN_SNR, LossyOptions
from bnfold.options import as_globs, option, require_at_least, require_choice
from bnfold.targets.target import ActivationType, Fallback, RewriteName


@dataclass(frozen=True)
class QuantizeOptions(LossyOptions):
    """The options that `quantize` has in addition to those it shares with `compare`."""

    max_time: float | None = option(None, "The result's longest allowed run time, relative to the original.", "RATIO")
    fallback: Fallback | None = option(
        None, "The precision of the tensors that a goal keeps out of int8. By default, the target's usual one."
    )
    activations: ActivationType | None = option(
        None, "The type of the quantized activations. By default, the target's usual one."
    )
    keep_float: Sequence[str] = option((), "Leave these nodes unquantized. Repeatable.", "GLOB", as_globs, list[str])
    per_tensor: bool = option(False, "Use one scale for each layer's weights, instead of one per channel.")
    chip: int | None = option(None, "For --target qnn: the soc_model to compile for, such as 57 for SM8650.", "N")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least("--chip", self.chip, 1)
        if self.run.inputs is None:
            raise UsageError("quantize needs data to calibrate on; name some real samples, such as 64, with --inputs")
        for flag, value, known, possible in (
            ("fallback", self.fallback, Fallback, self.rules.fallbacks),
            ("activations", self.activations, ActivationType, self.rules.activations),
        ):
            require_choice(flag, value, known)
            if value is not None and value not in possible:
                raise UsageError(f"--target {self.target} can't run --{flag} {value}; choose {' or '.join(possible)}")
        if self.max_time is not None and not 0 < self.max_time < inf:
            raise UsageError(f"--max-time is {self.max_time:g}; give a ratio above 0, such as 0.8")
        if self.max_time is not None and not self.rules.is_timed:
            cause = f"--max-time needs a timing, and --target {self.target} can't be timed on this machine"
            raise UsageError(f"{cause}; leave it out, and time the file on the device that will run it")
        if self.keep_float and not self.rules.runs_float_nodes:
            raise UsageError(f"--target {self.target} can't run float nodes; set a goal instead of --keep-float")

    def with_min_snr(self, min_snr: float | str | None) -> "QuantizeOptions":
        """Apply --min-snr. If no accuracy goal is given, it defaults to DEFAULT_MIN_SNR; "none" turns that off."""
        is_unwanted = self.goals.are_set if min_snr is None else str(min_snr).lower() == "none"
        if is_unwanted:
            return self
        try:
            decibels = DEFAULT_MIN_SNR if min_snr is None else float(min_snr)
        except ValueError:
            raise UsageError(f"--min-snr {min_snr} is not understood; give a number of decibels, or none") from None
        return replace(self, goals=replace(self.goals, min_snr=decibels))

    @property
    def activation_type(self) -> ActivationType:
        return self.activations or self.rules.activations[0]

    @property
    def higher_precision(self) -> Fallback:
        return self.fallback or self.rules.fallbacks[0]

    @property
    def searches(self) -> bool:
        """Whether to search for tensors to keep in higher precision: a goal is set, and --fallback is not `none`."""
        return self.goals.are_set and self.higher_precision != "none"

    @property
    def may_use_int16(self) -> bool:
        return self.higher_precision == "int16" and self.goals.are_set

    @property
    def rewrites(self) -> set[RewriteName]:
        """The rewrites of the float model that the target asks for."""
        return self.rules.rewrites(self.may_use_int16)
