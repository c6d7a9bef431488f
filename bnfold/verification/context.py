"""What every step of one verification works with."""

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

# The largest prime below 2^16: a prime, so that the noise doesn't repeat in step with any axis.
_POOL_SIZE = 65521

# About the size of a processor's last cache. Each stage then reuses the memory of the one before it.
STAGE_BYTES = 1 << 24


class RandomPool:
    """Random values of any shape, cut from one pool: drawing each anew would take longer than running the models."""

    def __init__(self, pool: Array, rng: np.random.Generator) -> None:
        # Twice in a row, so that a slice may start anywhere.
        self._pool, self._rng = np.tile(pool.astype(np.float32), 2), rng

    @classmethod
    def normal(cls, rng: np.random.Generator) -> "RandomPool":
        return cls(rng.standard_normal(_POOL_SIZE), rng)

    @classmethod
    def around_one(cls, rng: np.random.Generator) -> "RandomPool":
        """Random signs, on magnitudes that differ enough for two of them not to cancel."""
        return cls(rng.choice([-1, 1], _POOL_SIZE) * rng.uniform(0.5, 1.5, _POOL_SIZE), rng)

    def for_another_thread(self) -> "RandomPool":
        """The same pool with a generator of its own, so that no result depends on which thread is first."""
        pool = copy.copy(self)
        pool._rng = self._rng.spawn(1)[0]
        return pool

    def take(self, shape: tuple[int, ...], start: int | None = None) -> Array:
        start = int(self._rng.integers(_POOL_SIZE)) if start is None else start % _POOL_SIZE
        if prod(shape) <= _POOL_SIZE:
            return self._pool[start : start + prod(shape)].reshape(shape).copy()
        return np.resize(self._pool[start : start + _POOL_SIZE], shape)


@dataclass
class Context:
    engine: Engine
    options: VerifyOptions
    # Changed regions run in float32 where a model has a 16-bit type.
    precision: Precision
    progress: Progress
    # By topic, so that each topic gets one warning.
    warnings: dict[str, str] = field(default_factory=dict)
    # Of the equalized tensors, as far as they are fitted.
    factors: dict[str, Factors] = field(default_factory=dict)
    sample: Batch = field(default_factory=lambda: Batch({}, "no input"))

    def __post_init__(self) -> None:
        rng = np.random.default_rng(self.options.run.seed)
        self.normal, self.signs = RandomPool.normal(rng), RandomPool.around_one(rng)

    def runner(self, flow: Dataflow, precision: Precision | None = None) -> StagedRunner:
        return StagedRunner(
            self.engine,
            flow,
            precision or self.precision,
            most_weight_bytes=STAGE_BYTES,
            most_tensor_bytes=STAGE_BYTES,
        )

    def run(self, runner: RegionRunner, values: Values, synthetic: bool, precision: Precision | None = None) -> Values:
        return runner.run(self.engine, values, self.factors, precision or self.precision, synthetic)

    def tell(self, activity: str, share_done: float = 1) -> None:
        if self.sample.place:
            activity, share_done = f"{self.sample.place}, {activity}", self.sample.share_done
        self.progress(f"verifying: {activity}", share_done)
