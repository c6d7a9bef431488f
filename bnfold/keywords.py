"""The types of the public functions' keyword arguments. Their defaults come from the option classes."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypedDict, TypeVar, get_args

from bnfold.fusion.options import FoldTarget, Leftover
from bnfold.measuring.options import Metric
from bnfold.options import Pixels, Resize, ShapeRequests, declared_options
from bnfold.paths import PathLike
from bnfold.targets import ActivationType, Fallback, TargetName

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    Arrays = ArrayLike | Mapping[str, ArrayLike]
    Data = str | os.PathLike[str] | Arrays | Iterable[Arrays]

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class _CommonKeywords(TypedDict, total=False):
    inputs: "Data | None"
    resize: Resize
    pixels: Pixels | None
    mean: float | Sequence[float]
    std: float | Sequence[float]
    bgr: bool
    shape: ShapeRequests | None
    custom_ops: PathLike | Sequence[PathLike]
    report: PathLike | Sequence[PathLike]
    progress: Callable[[str], None] | None


class _RandomInputKeywords(TypedDict, total=False):
    runs: int
    seed: int


class _LossyKeywords(_CommonKeywords, total=False):
    min_agreement: float | None
    max_drop: float | None
    metric: Metric | str | None
    target: TargetName
    input_check: bool
    ignore_output: str | Sequence[str]


class VerifyKeywords(_CommonKeywords, _RandomInputKeywords, total=False):
    tolerance: float | None


class FuseKeywords(VerifyKeywords, total=False):
    target: FoldTarget
    leftover: Leftover
    merge_branches: bool
    layer_norm: bool
    freeze_initializers: bool
    equalize: bool
    equalize_activations: bool
    exclude: str | Sequence[str]
    max_left: int | None
    max_kept: int | None
    fold_input_scaling: bool


class CompareKeywords(_LossyKeywords, _RandomInputKeywords, total=False):
    min_snr: float | None
    sensitivity: bool
    optimized: bool
    outputs: "Data | None"


class QuantizeKeywords(_LossyKeywords, total=False):
    max_time: float | None
    fallback: Fallback | None
    keep_float: str | Sequence[str]
    per_tensor: bool
    chip: int | None
    activations: ActivationType | None


def with_keywords(*groups: type) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Gives a function with `**keywords: Unpack[...]` a signature that lists each keyword, with its default.

    The defaults come from the option classes `groups`. `help` and `inspect.signature` then show each keyword, and an
    unknown one is a TypeError.
    """
    options = [option for group in groups for _, option in declared_options(group)]
    defaults = {"report": ()} | {option.name: option.default for option in options if option.default is not MISSING}

    def decorated(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        written = inspect.signature(function)
        *parameters, rest = written.parameters.values()
        for name, annotation in get_args(rest.annotation)[0].__annotations__.items():
            annotation = getattr(annotation, "__forward_arg__", annotation)  # a TypedDict wraps a quoted type
            default: Any = defaults.get(name)
            parameters.append(inspect.Parameter(name, rest.KEYWORD_ONLY, default=default, annotation=annotation))
        signature = written.replace(parameters=parameters)

        @wraps(function)
        def checked(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
            if unknown := [name for name in keywords if name not in signature.parameters]:
                raise TypeError(f"{function.__name__}() got an unexpected keyword argument {unknown[0]!r}")
            return function(*arguments, **keywords)

        checked.__signature__ = signature  # type: ignore[attr-defined]
        return checked

    return decorated
