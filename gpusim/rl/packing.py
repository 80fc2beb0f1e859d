"""The fields of a transition lie side by side in memory, so that reading a random one seldom misses the cache twice."""

import math

import torch
from torch import Tensor


class Packing:
    """A packing puts all fields of one type into the columns of one table [rows, columns]."""

    def __init__(self, examples: dict[str, Tensor], leading_axes: int) -> None:
        self._shapes = {name: each.shape[leading_axes:] for name, each in examples.items()}
        self._widths: dict[torch.dtype, dict[str, int]] = {}
        for name, each in examples.items():
            self._widths.setdefault(each.dtype, {})[name] = math.prod(self._shapes[name])

    def zeros(self, rows: int, device: torch.device) -> list[Tensor]:
        return [torch.zeros(rows, sum(own.values()), dtype=dtype, device=device) for dtype, own in self._widths.items()]

    def fields(self, tables: list[Tensor]) -> dict[str, Tensor]:
        """Return each field as a view [rows, ...] of the tables."""
        fields: dict[str, Tensor] = {}
        for table, widths in zip(tables, self._widths.values(), strict=True):
            for name, columns in zip(widths, table.split_with_sizes(list(widths.values()), 1), strict=True):
                shape = self._shapes[name]
                fields[name] = columns if len(shape) == 1 else columns.view(len(table), *shape)
        return fields
