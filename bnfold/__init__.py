"""Fold BatchNormalization into the weights of an ONNX model, and check that it still computes the same."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bnfold import kernels
    from bnfold.api import compare, fuse, quantize, verify
    from bnfold.comparison.result import CompareResult
    from bnfold.errors import BnfoldError, InputError, OutputError, RejectedError
    from bnfold.fusion.result import FuseResult
    from bnfold.quantization.result import QuantizeResult
    from bnfold.verification.result import VerifyResult

__version__ = "0.2.0"
__all__ = [
    "BnfoldError",
    "CompareResult",
    "FuseResult",
    "InputError",
    "OutputError",
    "QuantizeResult",
    "RejectedError",
    "VerifyResult",
    "compare",
    "fuse",
    "kernels",
    "quantize",
    "verify",
]


def __getattr__(name: str) -> object:
    # The public names are imported on first use, so that `--help` and `bnfold.kernels` start without importing onnx.
    if name not in __all__:
        raise AttributeError(f"module 'bnfold' has no attribute {name!r}")
    if name == "kernels":
        return import_module("bnfold.kernels")
    home = "errors" if name.endswith("Error") else "api"
    return getattr(import_module(f"bnfold.{home}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
