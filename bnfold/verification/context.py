"""What every step of one verification works with."""

from dataclasses import dataclass, field

import numpy as np

from bnfold.inputs.data import Sample
from bnfold.model.dtypes import DOUBLE, FLOAT
from bnfold.model.precision import Precision
from bnfold.options import Progress, VerifyOptions
from bnfold.pairing.diff import Diff
from bnfold.runtime.engine import Engine
from bnfold.verification.error_bounds import Noise, Shaker


@dataclass
class Context:
    engine: Engine
    options: VerifyOptions
    # How changes are run: in float32 where a model has a 16-bit type.
    precision: Precision
    progress: Progress
    # By kind, so that each kind is said once.
    warnings: dict[str, str] = field(default_factory=dict)
    sample: Sample = field(default_factory=lambda: Sample({}, "no input"))

    def __post_init__(self) -> None:
        rng = np.random.default_rng(self.options.run.seed)
        self.noise, self._signs = Noise.normal(rng), Noise.around_one(rng)

    def tell(self, activity: str, share_done: float = 1) -> None:
        if self.sample.place:
            activity, share_done = f"{self.sample.place}, {activity}", self.sample.share_done
        self.progress(f"verifying: {activity}", share_done)

    def shakers(self, diff: Diff, working_type: int, times: float = 1) -> list[Shaker]:
        """One for each of the two models."""
        return [Shaker(self._signs, working_type, traits.settings, times) for traits in diff.traits]


def working_type_at(diff: Diff, tensor: str) -> int:
    """The type whose arithmetic limits a tensor's precision."""
    return DOUBLE if diff.narrowest_type(tensor) == DOUBLE else FLOAT
