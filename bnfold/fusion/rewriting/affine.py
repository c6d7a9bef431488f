"""The per-channel affine transform y = (x - mean) / std * gamma + beta."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from bnfold.graph.dtypes import Array
from bnfold.kernels._fuse import fold_bias


class Affine:
    """A scale and shift for each channel, held as the four terms of a normalization.

    `terms` stacks mean, std, gamma and beta. Each has the rank of the tensor that it applies to, and size 1 on the axes
    along which it doesn't vary.
    """

    __slots__ = ("_shift", "terms")

    def __init__(self, terms: Array) -> None:
        self.terms = terms
        self._shift: Array | None = None

    @classmethod
    def of(
        cls, like: Array, *, mean: ArrayLike = 0, std: ArrayLike = 1, gamma: ArrayLike = 1, beta: ArrayLike = 0
    ) -> "Affine":
        """A transform with the shape and type of `like`."""
        terms = np.empty((4, *like.shape), like.dtype)
        terms[0] = mean
        terms[1] = std
        terms[2] = gamma
        terms[3] = beta
        return cls(terms)

    @classmethod
    def joined(cls, parts: Sequence["Affine"], axis: int, sizes: Sequence[int]) -> "Affine":
        """Concatenate the transforms of tensors that have these sizes along `axis`.

        The transforms must not vary along any other axis.
        """
        shapes = [[size if other_axis == axis else 1 for other_axis in range(parts[0].rank)] for size in sizes]
        return cls(
            np.concatenate([part.broadcast(shape).terms for part, shape in zip(parts, shapes, strict=True)], axis + 1)
        )

    @property
    def mean(self) -> Array:
        return np.asarray(self.terms[0])

    @property
    def std(self) -> Array:
        return np.asarray(self.terms[1])

    @property
    def gamma(self) -> Array:
        return np.asarray(self.terms[2])

    @property
    def beta(self) -> Array:
        return np.asarray(self.terms[3])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.terms.shape[1:]

    @property
    def rank(self) -> int:
        return self.terms.ndim - 1

    @property
    def varying_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if size != 1]

    @property
    def scale(self) -> Array:
        return np.asarray(self.gamma / self.std)

    @property
    def shift(self) -> Array:
        """The shift in `y = scale * x + shift`. It is in float64, because its two parts may nearly cancel."""
        if self._shift is None:
            self._shift = np.asarray(fold_bias(np.zeros(()), *self.terms.astype(np.float64)))
        return self._shift

    @property
    def scales(self) -> bool:
        """Whether the scale differs from 1 in any channel."""
        return bool(np.count_nonzero(self.gamma != self.std))

    @property
    def shifts(self) -> bool:
        """Whether the shift differs from 0 in any channel."""
        return bool(np.count_nonzero(self.shift))

    @property
    def is_identity(self) -> bool:
        return not (self.scales or self.shifts)

    def __call__(self, values: Array) -> Array:
        return np.asarray(fold_bias(values, *self.terms))

    def same_as(self, other: "Affine") -> bool:
        return bool((self.terms == other.terms).all())

    def identity(self) -> "Affine":
        """The transform that changes nothing, in this one's rank and type."""
        return Affine.of(np.zeros((1,) * self.rank, self.terms.dtype))

    def split(self, axis: int, sizes: Sequence[int]) -> list["Affine"]:
        before = (slice(None),) * (axis + 1)
        ends = accumulate(sizes)
        return [Affine(self.terms[(*before, slice(end - size, end))]) for size, end in zip(sizes, ends, strict=True)]

    def then(self, later: "Affine") -> "Affine":
        """The transform that applies `self` first and `later` second. `self.gamma` must have no zeros."""
        mean, std, gamma, beta = self.terms.astype(np.float64)
        like = np.zeros(np.broadcast_shapes(self.shape, later.shape), np.result_type(self.terms, later.terms))
        mean, std = mean + (later.mean - beta) * std / gamma, later.std * std / gamma
        return Affine.of(like, mean=mean, std=std, gamma=later.gamma, beta=later.beta)

    def inverse(self) -> "Affine":
        """The transform that undoes this one: mean swaps with beta, and std with gamma."""
        return Affine(self.terms[::-1])

    def with_shift_times(self, factor: Array | float) -> "Affine":
        """The transform with the same scale, and its shift multiplied by `factor`."""
        mean, std, gamma, beta = self.terms
        scaled = np.asarray(mean * factor)
        return Affine.of(scaled, mean=scaled, std=std, gamma=gamma, beta=beta * factor)

    def reshaped(self, shape: Sequence[int]) -> "Affine":
        return Affine(self.terms.reshape(4, *shape))

    def with_rank(self, rank: int) -> "Affine":
        """Add or drop leading axes of size 1, as broadcasting does."""
        return self.reshaped(((1,) * rank + self.shape)[self.rank :])

    def broadcast(self, shape: Sequence[int]) -> "Affine":
        return Affine(np.broadcast_to(self.terms, (4, *shape)))

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether the transform broadcasts to `shape` without enlarging it."""
        padded = ((1,) * self.rank + tuple(shape))[len(shape) :]
        return all(size in (1, full_size) for size, full_size in zip(self.shape, padded, strict=True))

    def compressed(self) -> "Affine":
        """The same transform, with size 1 on every axis along which it turns out not to vary."""
        terms = self.terms
        for axis in self.varying_axes:
            first = terms.take([0], axis + 1)
            if (terms == first).all():
                terms = first
        return Affine(terms)


# A transform for each input, or each output, of a node. None stands for a tensor whose values don't change.
Transforms = list[Affine | None]
