"""Detects input standardization that must not be folded, because an int8 model depends on it.

Folding it is exact in floating point, but makes the first layer read the raw features. If those have very different
magnitudes, one int8 scale for all of them rounds the small ones to zero.
"""

from contextlib import suppress

import numpy as np

from bnfold.fusion.rewriting.affine import Affine
from bnfold.fusion.rewriting.chain_values import transform_of
from bnfold.fusion.rewriting.chains import Chain, is_graph_input
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.fusion.rewriting.view import View

# A standardized feature lies within this many deviations of its mean.
_DEVIATIONS = 4
# Folding is harmful if it makes the quantization step this many times coarser, which loses two bits.
_HARMFUL = 4


@np.errstate(all="ignore")
def is_uneven_standardization(view: View, chain: Chain) -> bool:
    """Whether a chain standardizes input features of very different magnitudes."""
    if not chain.is_lone_arithmetic and is_graph_input(view, chain.graph, chain.data):
        with suppress(CannotFold):
            return _coarsening(transform_of(view, chain)) >= _HARMFUL
    return False


def require_harmless(view: View, chain: Chain, folded: Affine) -> None:
    """Refuse a fold that would ruin int8 accuracy.

    `folded` is the part of the transform that the layers would absorb.
    """
    if is_uneven_standardization(view, chain) and _coarsening(folded) >= _HARMFUL:
        cause = "it standardizes input features of very different magnitudes"
        raise CannotFold(
            "hurts-int8", f"{cause}, and one int8 scale on the raw features would round the small ones away"
        )


def _coarsening(affine: Affine) -> float:
    """How many times coarser int8's step is on the raw features than on the standardized ones (RMS over features)."""
    scale, shift = (term.reshape(-1) for term in np.broadcast_arrays(affine.scale, affine.shift))
    used = scale != 0
    mean, reach = -shift[used] / scale[used], _DEVIATIONS / np.abs(scale[used])
    # A quantized range always includes zero.
    width = (mean + reach).max(initial=0) - (mean - reach).min(initial=0)
    return float(np.sqrt(np.square(width / (2 * reach)).sum() / max(1, used.sum())))
