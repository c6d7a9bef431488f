"""Random arrays for test inputs and perturbations."""

from math import prod

import numpy as np

from bnfold.graph.dtypes import Array

# The largest prime below 2^16: a prime, so that the noise doesn't repeat in step with any axis.
_POOL_SIZE = 65521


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

    def take(self, shape: tuple[int, ...], start: int | None = None) -> Array:
        start = int(self._rng.integers(_POOL_SIZE)) if start is None else start % _POOL_SIZE
        if prod(shape) <= _POOL_SIZE:
            return self._pool[start : start + prod(shape)].reshape(shape).copy()
        return np.resize(self._pool[start : start + _POOL_SIZE], shape)
