"""Converting between element types."""

import numpy as np
import pytest

from bnfold.graph.dtypes import as_float32


@pytest.mark.parametrize("count", [6, 3 << 16, 200_001])
def test_every_float16_is_widened_as_numpy_does(count):
    values = np.arange(count).astype(np.uint16).view(np.float16).reshape(3, -1).T
    widened = as_float32(values)
    assert (widened.dtype, widened.shape) == (np.float32, values.shape)
    assert widened.tobytes() == values.astype(np.float32).tobytes()
