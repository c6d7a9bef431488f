"""Seeded values for the inputs of a changed region, where the original's own values can't show a fault."""

from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from bnfold.check.compare import is_float, peak
from bnfold.inputs.generated import MAX_GENERATED_BYTES
from bnfold.inputs.hints import Hints
from bnfold.model.constants import Constants
from bnfold.model.dtypes import FLOATS, Array, numpy_type
from bnfold.model.graph import Index
from bnfold.model.inference import Shape
from bnfold.runtime.engine import Missing
from bnfold.runtime.flow import Flow

# Loud enough to reach a Clip's bounds, and to make the weights count for more than the bias.
LOUD = 32.0
_FREE_SIZE = 16
# A prime, so that the noise doesn't repeat in step with any axis.
_POOL_SIZE = 65521


class Probes:
    def __init__(self, flow: Flow, rng: np.random.Generator) -> None:
        self._flow, self._hints = flow, Hints(flow)
        self._pool = rng.standard_normal(_POOL_SIZE, np.float32)
        self._rng = rng

    def like(self, name: str, real: Any, amplitude: float) -> Any:
        """Noise in place of a real value, or of one that is Missing."""
        if isinstance(real, Missing):
            elem_type, shape = self._guess(name)
            usable = elem_type in FLOATS and prod(shape) * 8 <= MAX_GENERATED_BYTES
            return self._noise(shape, amplitude, numpy_type(elem_type)) if usable else real
        # A short vector of floats is more likely a size or a bound than data.
        if not is_float(real) or real.ndim < 2:
            return real
        # What follows a Relu may rightly count on never seeing a negative value.
        one_sided = real.size and real.min() >= 0
        magnitude = peak(real) / 4 if amplitude > 1 else 1
        return self._noise(
            real.shape, amplitude * (magnitude if 1 < magnitude < 64 else 1), real.dtype, bool(one_sided)
        )

    def _noise(self, shape: tuple[int, ...], amplitude: float, dtype: Any, one_sided: bool = False) -> Array:
        pool = np.roll(self._pool, self._rng.integers(_POOL_SIZE))[: prod(shape)] * np.float32(amplitude)
        return np.resize((np.abs(pool) if one_sided else pool).astype(dtype), shape)

    def _guess(self, name: str) -> tuple[int, tuple[int, ...]]:
        hint, (elem_type, known) = self._hints.shape(name), self._inferred(name)
        known = (None,) * (hint.rank or (2 if -1 in hint.sizes else 4)) if known is None else known
        return elem_type or hint.elem_type, tuple(
            size if isinstance(size, int) else hint.size(axis, len(known)) or (_FREE_SIZE if axis else 1)
            for axis, size in enumerate(known)
        )

    def _inferred(self, name: str) -> tuple[int, Shape | None]:
        index, constants = self._analysis
        homes = [graph for graph in index.graphs if name in graph.producers or name in graph.inputs] or [index.root]
        home = next((graph for graph in homes if graph.proto is self._flow.graph), homes[0])
        return constants.shapes.elem_type(home, name), constants.shapes.shape(home, name)

    @cached_property
    def _analysis(self) -> tuple[Index, Constants]:
        index = Index(self._flow.model)
        return index, Constants(index, freeze_initializers=True)
