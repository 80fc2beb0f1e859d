"""This module turns the settings of many candidates into tensors."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

S = TypeVar("S")
P = TypeVar("P")
Choice = dict[str, Tensor]  # This maps each option of a setting to a mask of the candidates that chose it.


class BatchedSettings(Generic[S]):
    """This class gives the settings of `candidates` as tensors of `shape`, which broadcasts against the clusters.

    Whatever shapes the computation (options, lengths of lists and windows) also covers the settings in `space`. Batches
    drawn from one search space therefore give equal rules, and share their compiled code.
    """

    def __init__(
        self, candidates: Sequence[S], space: Sequence[S], shape: tuple[int, ...], device: torch.device
    ) -> None:
        self.candidates, self.space, self.shape, self.device = candidates, space, shape, device

    def tensor(self, get: Callable[[S], Any], dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.tensor([get(each) for each in self.candidates], dtype=dtype, device=self.device).view(self.shape)

    def divisor(self, number: float) -> Tensor:
        """Return a tensor to divide by. With a plain number, CUDA uses the reciprocal, and ceil(21 / 7) can be 4."""
        return self.tensor(lambda each: number)

    def largest(self, get: Callable[[S], float]) -> int:
        return max(0, *(int(get(each)) for each in (*self.candidates, *self.space)))

    def choice(self, get: Callable[[S], str]) -> Choice:
        options = sorted({get(each) for each in (*self.candidates, *self.space)})
        return {option: self.tensor(lambda each: get(each) == option, torch.bool) for option in options}  # noqa: B023

    def part(self, get: Callable[[S], P]) -> "BatchedSettings[P]":
        return BatchedSettings(list(map(get, self.candidates)), list(map(get, self.space)), self.shape, self.device)

    def each_of(self, get: Callable[[S], Sequence[P]]) -> "list[BatchedSettings[P]]":
        """Return a batch for each entry of a list. Shorter lists repeat their entries, which changes no extreme."""
        lists = self.part(get)
        return [lists.part(lambda each: each[index % len(each)]) for index in range(lists.largest(len))]  # noqa: B023


def choose(choice: Choice, formula: Callable[[str], Tensor]) -> Tensor:
    """Return each cluster's result under its own option. An option that no candidate can choose is not computed."""
    first, *others = choice
    result = formula(first)
    for option in others:
        result = torch.where(choice[option], formula(option), result)
    return result
