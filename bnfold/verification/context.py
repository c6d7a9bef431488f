"""What every step of one verification works with."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from bnfold.model.dtypes import DOUBLE, FLOAT
from bnfold.model.precision import Precision
from bnfold.options import Settings
from bnfold.pairing.diff import Diff
from bnfold.runtime.engine import Engine
from bnfold.verification.error_bounds import Noise, Shaker


@dataclass
class Context:
    engine: Engine
    settings: Settings
    # How changes are run: in float32 where a model has a 16-bit type.
    precision: Precision
    progress: Callable[[str], None]
    # By kind, so that each kind is said once.
    warnings: dict[str, str] = field(default_factory=dict)
    # How far through the inputs the work is.
    place: str = ""

    def __post_init__(self) -> None:
        rng = np.random.default_rng(self.settings.seed)
        self.noise, self._signs = Noise.normal(rng), Noise.around_one(rng)

    def tell(self, doing: str) -> None:
        self.progress(f"verifying: {self.place}, {doing}" if self.place else f"verifying: {doing}")

    def shakers(self, diff: Diff, working_type: int, times: float = 1) -> list[Shaker]:
        """One for each of the two models."""
        return [Shaker(self._signs, working_type, traits.settings, times) for traits in diff.traits]


def working_type_at(diff: Diff, tensor: str) -> int:
    """The type whose arithmetic limits a tensor's precision."""
    return DOUBLE if diff.narrowest_type(tensor) == DOUBLE else FLOAT
