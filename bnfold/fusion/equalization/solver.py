"""Finds the channel scales with the least noise, and decides which activations get an extra Min or Div."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Set

import numpy as np

from bnfold.fusion.equalization.limits import narrowed
from bnfold.fusion.equalization.matrices import Entries, strongest
from bnfold.fusion.equalization.network import ChannelNetwork, Crossing, LinearStep
from bnfold.fusion.equalization.noise import NoiseModel, NoiseTerm, ScaleLimits, activation_term, weight_term
from bnfold.fusion.equalization.statistics import Statistics
from bnfold.graph.dtypes import Array

_STEPS = 60
# An extra node must remove this share of all predicted noise, which is 0.013 dB.
_MIN_GAIN = 0.003
# Neighbouring crossings affect each other, so only every third is tried at a time.
_TRIAL_STRIDE = 3
# How much a Relu's input counts in the noise, although it is not quantized. If it did not count, a channel that is
# always negative would grow until its bias overflowed a quantizer's int32.
_MERGED_WEIGHT = 0.01


class Solver:
    """Minimizes the predicted noise over the log scales, which it keeps in `logs`.

    To save memory, it tracks only the few weights that may be a layer's maximum. New scales can change which those are,
    so the weights are read again after each round.
    """

    def __init__(self, network: ChannelNetwork, statistics: Statistics, sensitivity: Array) -> None:
        self._network, self._statistics, self._sensitivity = network, statistics, sensitivity
        self.logs = np.zeros(network.scale_count)
        self.entries: dict[LinearStep, Entries] = {}
        self._add_strongest_entries()

    def solve(self, limits: ScaleLimits, added_nodes: Set[Crossing], rounds: int) -> None:
        """Minimize the noise within the limits, and update `logs`.

        Then, `rounds` times, find the largest weights under the new scales and minimize again.
        """
        for _ in range(rounds):
            self.logs = NoiseModel(self._network, self._terms(added_nodes)).minimize(self.logs, limits, _STEPS)
            self._add_strongest_entries()
        self.logs = NoiseModel(self._network, self._terms(added_nodes)).minimize(self.logs, limits, _STEPS)

    def worthwhile(
        self,
        limits: ScaleLimits,
        without_nodes: Mapping[Crossing, ScaleLimits],
        least_gain: Callable[[Crossing], float] = lambda _: _MIN_GAIN,
    ) -> set[Crossing]:
        """Choose the crossings that are worth an extra node.

        This starts with an extra node at every crossing. It keeps a node only if the predicted noise would be higher
        without it by more than `least_gain`, a fraction of the total.
        """
        network = self._network
        added_nodes = set(without_nodes)
        self.solve(limits, added_nodes, rounds=2)
        terms_of = _terms_of_crossings(network, self._terms(added_nodes))

        def least_noise(crossings: Set[Crossing]) -> tuple[Array, Array]:
            noise = NoiseModel(network, self._terms(crossings))
            logs = noise.minimize(self.logs, narrowed(limits, network, without_nodes, crossings), _STEPS)
            return logs, noise.at(logs)[0]

        priced = [crossing for crossing in without_nodes if crossing.kind != "factor"]
        for tried in filter(None, (priced[start::_TRIAL_STRIDE] for start in range(_TRIAL_STRIDE))):
            self.logs, before = least_noise(added_nodes)
            growth = least_noise(added_nodes.difference(tried))[1] - before
            added_nodes -= {
                crossing
                for crossing in tried
                if not growth[terms_of[crossing]].sum() > least_gain(crossing) * before.sum()
            }
        return added_nodes

    def _terms(self, added_nodes: Set[Crossing]) -> list[NoiseTerm]:
        """The noise term of every layer's weights and of every activation, given the nodes that are added."""
        sensitivity = self._sensitivity.copy()
        for crossing in self._network.crossings:
            if crossing.added and crossing not in added_nodes:  # a node that isn't added makes no noise
                sensitivity[crossing.added.outputs] = 0
        weights = [
            weight_term(layer, entries, self._statistics, sensitivity) for layer, entries in self.entries.items()
        ]
        activations = [activation_term(channels, self._statistics, sensitivity) for channels in self._network.quantized]
        slight = _MERGED_WEIGHT * sensitivity
        return (
            weights
            + activations
            + [activation_term(channels, self._statistics, slight) for channels in self._network.merged]
        )

    def _add_strongest_entries(self) -> None:
        scales = np.exp(self.logs)[self._network.scale_of]
        for layer in self._network.layers:
            found = strongest(layer.matrix.read(), scales[layer.inputs], scales[layer.outputs])
            both = Entries(*map(np.concatenate, zip(found, self.entries.get(layer, found), strict=True)))
            distinct = np.unique(both.outputs * len(layer.inputs) + both.inputs, return_index=True)[1]
            self.entries[layer] = Entries(*(field[distinct] for field in both))


def _terms_of_crossings(network: ChannelNetwork, terms: list[NoiseTerm]) -> dict[Crossing, list[int]]:
    """Map each crossing to the indices of the noise terms that depend on its scales, or on the node added for it."""
    crossings_at: dict[int, set[Crossing]] = defaultdict(set)
    for crossing in network.crossings:
        for scale in set(network.scale_of[crossing.channels].tolist()) - {0}:
            crossings_at[scale].add(crossing)
    made_by = {crossing.added.outputs[0]: {crossing} for crossing in network.crossings if crossing.added}
    found: dict[Crossing, list[int]] = defaultdict(list)
    for number, term in enumerate(terms):
        scales = network.scale_of[np.r_[term.inputs.ravel(), term.outputs.ravel()]].tolist()
        for crossing in made_by.get(term.outputs.flat[0], set()).union(*(crossings_at[scale] for scale in scales)):
            found[crossing].append(number)
    return found
