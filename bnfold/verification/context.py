"""What every step of one verification works with."""

from dataclasses import dataclass, field

import numpy as np

from bnfold.data.batch import Batch
from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.precision import Precision
from bnfold.measuring.pairing.factors import Factors
from bnfold.measuring.pairing.region_runner import RegionRunner
from bnfold.options import Progress
from bnfold.runtime.engine import Engine, Values
from bnfold.runtime.runners import StagedRunner
from bnfold.verification.options import VerifyOptions
from bnfold.verification.probes.random_pool import RandomPool

# About the size of a processor's last cache. Each stage then reuses the memory of the one before it.
STAGE_BYTES = 1 << 24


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
