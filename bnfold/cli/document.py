"""Results as JSON."""

import math
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any


def schema_of(command: str) -> int:
    """The version of a command's JSON. In 2, an output's `snr_db` is about its mean."""
    return 2 if command in ("compare", "quantize") else 1


def fields_of(result: object) -> dict[str, Any]:
    return {name: value for name, value in vars(result).items() if name != "model"}


def as_json(value: Any) -> Any:
    """Strict JSON values: an infinite error becomes null."""
    if is_dataclass(value):
        return as_json(fields_of(value))
    if isinstance(value, dict):
        return {name: as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value
