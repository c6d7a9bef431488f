"""The options of `fuse` and `inspect`."""

# ruff: noqa: RUF009 (`option` returns a field)

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from bnfold.options import RunOptions, as_globs, option, require_at_least, require_choice
from bnfold.verification.options import VerifyOptions

FoldTarget = Literal["onnx", "onnxruntime"]
Leftover = Literal["keep", "conv", "mul-add"]


@dataclass(frozen=True)
class FoldOptions:
    """What to fold, and how many normalizations may stay."""

    help_heading: ClassVar[str] = "Folding"

    target: FoldTarget = option("onnx", "onnxruntime also merges each activation into a FusedConv or FusedGemm.")
    leftover: Leftover = option("keep", "Replace the normalizations that can't fold with these operators.")
    merge_branches: bool = option(False, "Merge parallel Convs that are summed.")
    layer_norm: bool = option(False, "Fold the scale and shift of layer and RMS normalizations too.")
    freeze_initializers: bool = option(False, "Treat initializers that are also graph inputs as constants.")
    equalize: bool = option(False, "Rescale channels so that int8 loses less. Adds no nodes.")
    equalize_activations: bool = option(False, "Equalize across Relu6 and hard-swish too. Adds nodes.")
    exclude: Sequence[str] = option((), "Leave these nodes unchanged. Repeatable.", "GLOB", as_globs, list[str])
    max_left: int | None = option(None, "Exit 1 if more than N BatchNormalization nodes would stay.", "N")
    max_kept: int | None = option(None, "As --max-left, but also counts normalizations written as Mul and Add.", "N")
    fold_input_scaling: bool = option(False, "Also fold a standardization of the input that an int8 model needs.")

    def __post_init__(self) -> None:
        require_choice("target", self.target, FoldTarget)
        require_choice("leftover", self.leftover, Leftover)
        require_at_least("--max-left", self.max_left, 0)
        require_at_least("--max-kept", self.max_kept, 0)

    @property
    def equalizes(self) -> bool:
        return self.equalize or self.equalize_activations


@dataclass(frozen=True)
class FuseOptions:
    """All the options of one run of `fuse` or `inspect`."""

    fold: FoldOptions
    # None skips verification.
    verify: VerifyOptions | None = None
    dry_run: bool = False
    # With several models, each --exclude pattern only has to match in one of them.
    is_one_of_several: bool = False

    @property
    def run(self) -> RunOptions:
        return self.verify.run if self.verify else RunOptions()

    @property
    def files_read(self) -> dict[Path, str]:
        return self.run.files_read
