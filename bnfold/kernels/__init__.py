"""Reference normalization kernels in pure NumPy.

Data is float32, float64, float16 or bfloat16. Arithmetic and statistics are float64 if any argument is float64, and
float32 otherwise. `out` receives the main result (the first, if there are several), and may be the input itself.
"""

from bnfold.kernels._batch import batch_norm, batch_norm_backward, batch_norm_train
from bnfold.kernels._fuse import fuse_conv
from bnfold.kernels._layer import layer_norm, layer_norm_backward

__all__ = ["batch_norm", "batch_norm_backward", "batch_norm_train", "fuse_conv", "layer_norm", "layer_norm_backward"]
