"""Poisson arrivals from alias tables (Walker, 1977): one lookup a draw, with no loop and no generator object."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Poisson

from gpusim.errors import GpusimError
from gpusim.runtime.memory import require_memory
from gpusim.workloads.threefry import threefry

BITS = 63  # of a draw. Every count's chance is kept to a multiple of 2^-63
MOST_ENTRIES = 2**22


class PoissonTable(NamedTuple):
    """A draw's low bits pick a column. The others, against the column's threshold, pick the column or its alias."""

    entries: Tensor  # int64 [rates x columns]: the threshold in the high bits, the alias in the low ones
    clusters: Tensor  # int32 [clusters]: 0, 1, ... Loading them is faster than a compiled `arange`
    columns: int  # a power of two
    lowest: Tensor | int  # the count that column 0 stands for, by cluster
    first_entry: Tensor | int  # of each cluster's table

    @classmethod
    def of(cls, rate: Tensor | float, clusters: int, device: torch.device) -> "PoissonTable":
        rates, table_of = torch.as_tensor(rate, dtype=torch.float64).cpu().unique(return_inverse=True)
        reach = 10 * rates.sqrt() + 12  # less than 2^-63 of the probability lies beyond
        lowest = (rates - reach).floor().clamp_min(0)
        columns = 2 ** math.ceil(math.log2(float((rates + reach - lowest).max()) + 1))
        if columns * len(rates) > MOST_ENTRIES:
            raise GpusimError(f"env.sampler=table needs {len(rates):,} tables of {columns:,}; use env.sampler=torch")
        counts = lowest[:, None] + torch.arange(columns)
        chances = Poisson(rates[:, None], validate_args=False).log_prob(counts).exp()
        entries = torch.tensor([entry for row in chances.tolist() for entry in _alias_entries(row)], device=device)
        require_memory(4 * clusters, device, f"env.num_envs={clusters}", "use fewer clusters")
        numbers = torch.arange(clusters, dtype=torch.int32, device=device)
        if len(rates) == 1:
            return cls(entries, numbers, columns, int(lowest), 0)
        return cls(entries, numbers, columns, lowest[table_of].int().to(device), (table_of * columns).to(device))

    def draw(self, stream: Tensor) -> Tensor:
        """int32 [clusters]. `stream` is int64 [2], a key and a step number: each pair gives its own draws."""
        key, step = stream.unbind()
        low, high = threefry((key.int(), ((key >> 32) + (step >> 32)).int()), (self.clusters, step.int()))
        bits = ((high & (2**31 - 1)).long() << 32) | (low.long() & (2**32 - 1))
        mask = self.columns - 1
        column = bits & mask
        entry = self.entries[column + self.first_entry]
        return torch.where((bits | mask) < (entry & ~mask), column, entry & mask).int() + self.lowest


def _alias_entries(chances: list[float]) -> list[int]:
    """Vose's method, in whole numbers, so that no rounding builds up in the tails."""
    columns, total = len(chances), math.fsum(chances)
    share = 2**BITS // columns
    weights = [round(chance / total * 2**BITS) for chance in chances]
    weights[weights.index(max(weights))] += 2**BITS - sum(weights)
    small = [column for column, weight in enumerate(weights) if weight < share]
    large = [column for column, weight in enumerate(weights) if weight >= share]
    entries = list(range(columns))  # a full column is its own alias
    while small:
        column, alias = small.pop(), large[-1]
        entries[column] = weights[column] * columns + alias
        weights[alias] -= share - weights[column]
        if weights[alias] < share:
            small.append(large.pop())
    return entries
