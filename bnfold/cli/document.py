"""Results as JSON."""

import math
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any


def schema_of(command: str) -> int:
    """Returns the schema version of a command's JSON. In version 2, `snr_db` subtracts the mean from the signal."""
    return 2 if command in ("compare", "quantize") else 1


def fields_of(result: object) -> dict[str, Any]:
    """Returns a result's fields, without the ModelProto that it may hold."""
    return {name: value for name, value in vars(result).items() if name != "model"}


def as_json(value: Any) -> Any:
    """Converts a result to values that strict JSON allows. Infinity and NaN become null."""
    if is_dataclass(value):
        return as_json(fields_of(value))
    if isinstance(value, dict):
        return {name: as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value
