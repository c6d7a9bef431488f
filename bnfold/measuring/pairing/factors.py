"""The factors between a tensor of the original and its equalized partner."""

from typing import Any, NamedTuple

import numpy as np

from bnfold.graph.dtypes import Array, broadcasts, is_float
from bnfold.runtime.engine import Missing


class Factors(NamedTuple):
    """Both broadcast against the tensor.

    `damping` is below 1 for a channel whose factor is uncertain. Test inputs are zero there. Those for a fit are only
    damped, so that the tensors downstream get the same factor, and are marked as uncertain too.
    """

    values: Array
    damping: Array

    @property
    def has_channels_first(self) -> bool:
        return self.values.ndim > 2 and self.values.shape[1] > 1

    def applied(self, value: Any, inverse: bool = False) -> Any:
        """The other model's value for the original's, or with `inverse` the reverse."""
        if not is_float(value):
            return value
        if not broadcasts(self.values, value):
            return Missing(
                "the factors fitted to an equalized tensor don't suit it at this size", is_models_fault=False
            )
        return np.asarray((np.divide if inverse else np.multiply)(value, self.values.astype(value.dtype)))
