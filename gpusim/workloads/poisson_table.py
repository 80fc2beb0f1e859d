"""This module draws Poisson arrivals from alias tables (Walker, 1977), with one lookup and no generator object."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Poisson

from gpusim.common.errors import GpusimError
from gpusim.workloads.threefry import threefry

BITS = 63  # A draw has this many bits, so each count's probability is a multiple of 2^-63.
MAX_ENTRIES = 2**22


class PoissonTable(NamedTuple):
    """This tuple holds an alias table for each of a finite set of rates.

    A draw's low bits pick a column. The others, against the column's threshold, pick the column or its alias.
    """

    entries: Tensor  # int64 [tables x columns] the threshold in the high bits, the alias in the low ones
    columns: int  # the columns of each table, which are a power of two
    lowest: Tensor  # int32 [tables] the count that column 0 stands for
    only_lowest: int  # `lowest` as a number, for use with a single rate
    table_of: Tensor  # int32 [rates] the table of each given rate; equal rates share a table

    @classmethod
    def of(cls, rate: Tensor | float, device: torch.device) -> "PoissonTable":
        rates, table_of = torch.as_tensor(rate, dtype=torch.float64).cpu().flatten().unique(return_inverse=True)
        reach = 10 * rates.sqrt() + 12  # Less than 2^-63 of the probability lies further from the mean.
        lowest = (rates - reach).floor().clamp_min(0)
        columns = 2 ** math.ceil(math.log2(float((rates + reach - lowest).max()) + 1))
        if columns * len(rates) > MAX_ENTRIES:
            raise GpusimError(f"env.sampler=table needs {len(rates):,} tables of {columns:,}; use env.sampler=torch")
        counts = lowest[:, None] + torch.arange(columns)
        chances = Poisson(rates[:, None], validate_args=False).log_prob(counts).exp()
        entries = torch.tensor([entry for row in chances.tolist() for entry in _alias_entries(row)], device=device)
        return cls(entries, columns, lowest.int().to(device), int(lowest[0]), table_of.int().to(device))

    def draw(self, stream: "Stream", clusters: Tensor, rate_index: Tensor | None = None) -> Tensor:
        """Draw an int32 count for each id in `clusters`. With several rates, `rate_index` picks each cluster's rate."""
        low, high = stream.bits(clusters)
        mask, table = self.columns - 1, None if rate_index is None else self.table_of[rate_index]
        column = low & mask
        entry = self.entries[column if table is None else column + table * self.columns]
        bits = ((high & (2**31 - 1)).long() << 32) | (low.long() & (2**32 - 1))
        count = torch.where((bits | mask) < (entry & ~mask), column, (entry & mask).int())
        return count + (self.only_lowest if table is None else self.lowest[table])


class Stream(NamedTuple):
    """A stream gives independent draws for each pair of a key and a step."""

    key: Tensor  # int64 []
    step: Tensor  # int64 []

    def bits(self, counters: Tensor) -> tuple[Tensor, Tensor]:
        """Return two random int32 words for each int32 counter."""
        key, step = self
        return threefry((key.int(), ((key >> 32) + (step >> 32)).int()), (counters, step.int()))

    def uniform(self, counters: Tensor) -> Tensor:
        """Return a float64 in [0, 1) for each counter, in steps of 2^-32."""
        return self.bits(counters)[0].double() * 2**-32 + 0.5


def _alias_entries(chances: list[float]) -> list[int]:
    """Build an alias table by Vose's method, in whole numbers, so that no rounding builds up in the tails."""
    columns, total = len(chances), math.fsum(chances)
    share = 2**BITS // columns
    weights = [round(chance / total * 2**BITS) for chance in chances]
    weights[weights.index(max(weights))] += 2**BITS - sum(weights)
    small = [column for column, weight in enumerate(weights) if weight < share]
    large = [column for column, weight in enumerate(weights) if weight >= share]
    entries = list(range(columns))  # A full column is its own alias.
    while small:
        column, alias = small.pop(), large[-1]
        entries[column] = weights[column] * columns + alias
        weights[alias] -= share - weights[column]
        if weights[alias] < share:
            small.append(large.pop())
    return entries
