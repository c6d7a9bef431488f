"""Finds the scales, and the crossings that are worth opening."""

from collections import defaultdict
from collections.abc import Mapping, Set

import numpy as np

from bnfold.equalization.limits import narrowed
from bnfold.equalization.matrices import Entries, strongest
from bnfold.equalization.network import Crossing, Layer, Network
from bnfold.equalization.noise import Limits, Noise, Term, activation_term, weight_term
from bnfold.equalization.statistics import Statistics
from bnfold.model.dtypes import Array

_STEPS = 60
# A crossing must remove this share of all predicted noise, which is 0.013 dB.
_WORTHWHILE = 0.003
# Neighbours share terms, and may stand in for each other. So every third crossing is tried at a time.
_APART = 3
# A Relu's input is not rounded, but counts for this share. Otherwise a channel that is always negative would grow
# without end, until its bias overflowed a quantizer's 32 bits.
_IF_MERGED = 0.01


class Solver:
    """A layer's peak is sought among a few entries, so that no summary is as large as the weights. Other scales may
    bring other entries to the top: after each round the weights are read again, and those join the rest."""

    def __init__(self, network: Network, statistics: Statistics, harm: Array) -> None:
        self._network, self._statistics, self._harm = network, statistics, harm
        self.logs = np.zeros(network.scale_count)
        self.entries: dict[Layer, Entries] = {}
        self._add_strongest_entries()

    def solve(self, limits: Limits, opened: Set[Crossing], rounds: int) -> None:
        for _ in range(rounds):
            self.logs = Noise(self._network, self._terms(opened)).minimize(self.logs, limits, _STEPS)
            self._add_strongest_entries()
        self.logs = Noise(self._network, self._terms(opened)).minimize(self.logs, limits, _STEPS)

    def worthwhile(self, limits: Limits, closed: Mapping[Crossing, Limits]) -> set[Crossing]:
        """Start with every crossing open, and close each whose own terms then grow by little."""
        network, opened = self._network, set(closed)
        self.solve(limits, opened, rounds=2)
        terms_of = _terms_of_crossings(network, self._terms(opened))

        def least_noise(crossings: Set[Crossing]) -> tuple[Array, Array]:
            noise = Noise(network, self._terms(crossings))
            logs = noise.minimize(self.logs, narrowed(limits, network, closed, crossings), _STEPS)
            return logs, noise.at(logs)[0]

        priced = [each for each in closed if each.kind != "factor"]
        for tried in filter(None, (priced[start::_APART] for start in range(_APART))):
            self.logs, before = least_noise(opened)
            growth = least_noise(opened.difference(tried))[1] - before
            opened -= {each for each in tried if not growth[terms_of[each]].sum() > _WORTHWHILE * before.sum()}
        return opened

    def _terms(self, opened: Set[Crossing]) -> list[Term]:
        harm = self._harm.copy()
        for crossing in self._network.crossings:
            if crossing.added and crossing not in opened:  # a node that isn't added makes no noise
                harm[crossing.added.outputs] = 0
        weights = [weight_term(layer, each, self._statistics, harm) for layer, each in self.entries.items()]
        activations = [activation_term(channels, self._statistics, harm) for channels in self._network.quantized]
        slight = _IF_MERGED * harm
        return (
            weights + activations + [activation_term(each, self._statistics, slight) for each in self._network.merged]
        )

    def _add_strongest_entries(self) -> None:
        scales = np.exp(self.logs)[self._network.scale_of]
        for layer in self._network.layers:
            found = strongest(layer.matrix.read(), scales[layer.inputs], scales[layer.outputs])
            both = Entries(*map(np.concatenate, zip(found, self.entries.get(layer, found), strict=True)))
            distinct = np.unique(both.outputs * len(layer.inputs) + both.inputs, return_index=True)[1]
            self.entries[layer] = Entries(*(each[distinct] for each in both))


def _terms_of_crossings(network: Network, terms: list[Term]) -> dict[Crossing, list[int]]:
    """The terms that depend on a crossing's scales, or exist only if it is open."""
    crossings_at: dict[int, set[Crossing]] = defaultdict(set)
    for crossing in network.crossings:
        for scale in set(network.scale_of[crossing.channels].tolist()) - {0}:
            crossings_at[scale].add(crossing)
    made_by = {each.added.outputs[0]: {each} for each in network.crossings if each.added}
    found: dict[Crossing, list[int]] = defaultdict(list)
    for number, term in enumerate(terms):
        scales = network.scale_of[np.r_[term.inputs.ravel(), term.outputs.ravel()]].tolist()
        for crossing in made_by.get(term.outputs.flat[0], set()).union(*(crossings_at[scale] for scale in scales)):
            found[crossing].append(number)
    return found
