"""Finds the steps that standardize raw features of unlike sizes. Folding one is exact, but ruins an int8 model.

The first layer would then read the raw features, and one int8 scale for all of them rounds the small ones away.
"""

import glob
import shlex
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from bnfold.rewriting.affine import Affine
from bnfold.rewriting.chain_values import transform_of
from bnfold.rewriting.chains import Chain, Chains, is_graph_input
from bnfold.rewriting.reasons import CannotFold
from bnfold.rewriting.view import View

# A standardized feature lies within this many deviations of its mean.
_DEVIATIONS = 4
# A step that is this many times as coarse loses two bits.
_HARMFUL = 4


@np.errstate(all="ignore")
def uneven_standardizations(view: View, chains: Chains) -> Iterator[Chain]:
    for chain in chains.values():
        if not chain.is_lone_arithmetic and is_graph_input(view, chain.graph, chain.data):
            with suppress(CannotFold):
                if _coarsening(transform_of(view, chain)) >= _HARMFUL:
                    yield chain


def warning_for(chain: Chain) -> str:
    flag = f"--exclude={shlex.quote(glob.escape(chain.head.label))}"
    return (
        f"`{chain.head.label}` standardized input features of very different sizes, and folding it would ruin an int8 "
        f"model; if you quantize next, keep it with {flag}, or run `bnfold quantize` on the original"
    )


def _coarsening(affine: Affine) -> float:
    """How many times as coarse int8's steps are on the raw features as on the standardized ones."""
    scale, shift = (each.reshape(-1) for each in np.broadcast_arrays(affine.scale, affine.shift))
    used = scale != 0
    mean, reach = -shift[used] / scale[used], _DEVIATIONS / np.abs(scale[used])
    # A quantized range always includes zero.
    width = (mean + reach).max(initial=0) - (mean - reach).min(initial=0)
    return float(np.sqrt(np.square(width / (2 * reach)).sum() / max(1, used.sum())))
