"""Results as JSON."""

import math
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

SCHEMA = 1


def as_json(value: Any) -> Any:
    """Strict JSON values: an infinite error becomes null."""
    if is_dataclass(value):
        return {name: as_json(item) for name, item in vars(value).items() if name != "model"}
    if isinstance(value, dict):
        return {name: as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value
