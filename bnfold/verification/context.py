"""The state that all parts of one verification share, and its source of random values."""

import copy
from dataclasses import dataclass, field
from math import prod

import numpy as np

from bnfold.data.batch import Batch
from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.dtypes import Array
from bnfold.graph.precision import Precision
from bnfold.measuring.pairing.factors import Factors
from bnfold.measuring.pairing.region_runner import RegionRunner
from bnfold.options import Progress
from bnfold.runtime.engine import Engine, Values
from bnfold.runtime.runners import StagedRunner
from bnfold.verification.options import VerifyOptions

# The largest prime below 2^16. With a prime, the random values don't repeat in step with any axis of a tensor.
_POOL_SIZE = 65521

# The size of a stage, which is about that of a processor's last-level cache. Each stage then reuses the cached memory
# of the one before it.
STAGE_BYTES = 1 << 24


class RandomPool:
    """Gives random arrays of any shape, as slices of one precomputed array.

    Generating new values each time would take longer than running the models.
    """

    def __init__(self, pool: Array, rng: np.random.Generator) -> None:
        # The values are stored twice in a row, so that a slice may start anywhere.
        self._pool = np.tile(pool.astype(np.float32), 2)
        self._rng = rng

    @classmethod
    def normal(cls, rng: np.random.Generator) -> "RandomPool":
        return cls(rng.standard_normal(_POOL_SIZE), rng)

    @classmethod
    def around_one(cls, rng: np.random.Generator) -> "RandomPool":
        """A pool of values near +1 and -1. Their magnitudes vary, so that two of them don't cancel exactly."""
        return cls(rng.choice([-1, 1], _POOL_SIZE) * rng.uniform(0.5, 1.5, _POOL_SIZE), rng)

    def for_another_thread(self) -> "RandomPool":
        """A copy with its own generator, so that the results don't depend on how threads are scheduled."""
        pool = copy.copy(self)
        pool._rng = self._rng.spawn(1)[0]
        return pool

    def take(self, shape: tuple[int, ...], start: int | None = None) -> Array:
        """A new array of random values, which begin at `start` in the pool, or else at a random offset."""
        start = int(self._rng.integers(_POOL_SIZE)) if start is None else start % _POOL_SIZE
        if prod(shape) <= _POOL_SIZE:
            return self._pool[start : start + prod(shape)].reshape(shape).copy()
        return np.resize(self._pool[start : start + _POOL_SIZE], shape)


@dataclass
class Context:
    """The engine, options and accumulated state of one verification."""

    engine: Engine
    options: VerifyOptions
    # Changed regions run in float32 where a model has a 16-bit type.
    precision: Precision
    progress: Progress
    # The warnings so far. They are keyed by topic, so that each topic gets only one.
    warnings: dict[str, str] = field(default_factory=dict)
    # The factors of the equalized tensors that have been fitted so far.
    factors: dict[str, Factors] = field(default_factory=dict)
    # The model input that is being checked.
    sample: Batch = field(default_factory=lambda: Batch({}, "no input"))

    def __post_init__(self) -> None:
        rng = np.random.default_rng(self.options.run.seed)
        self.normal = RandomPool.normal(rng)
        self.signs = RandomPool.around_one(rng)

    def runner(self, flow: Dataflow, precision: Precision | None = None) -> StagedRunner:
        """A runner that executes a whole graph in stages."""
        return StagedRunner(
            self.engine,
            flow,
            precision or self.precision,
            most_weight_bytes=STAGE_BYTES,
            most_tensor_bytes=STAGE_BYTES,
        )

    def run(self, runner: RegionRunner, values: Values, synthetic: bool, precision: Precision | None = None) -> Values:
        """Run some regions on these values, allowing for the per-channel factors of the equalized tensors so far."""
        return runner.run(self.engine, values, self.factors, precision or self.precision, synthetic)

    def tell(self, activity: str, share_done: float = 1) -> None:
        """Report progress to the user."""
        if self.sample.place:
            activity, share_done = f"{self.sample.place}, {activity}", self.sample.share_done
        self.progress(f"verifying: {activity}", share_done)
