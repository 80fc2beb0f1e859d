"""The HPA keeps a record of its own scaling in each direction, and that record forgets events.

A new event takes the place of the last one in the list that is older than its own direction's longest period. The other
direction's policies may look back further, and then no longer count that event.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Events(NamedTuple):
    """Both fields are int32 [places, *B]."""

    age: Tensor  # the event's age in syncs
    amount: Tensor  # the replicas added, or removed if negative, or 0 in an unused place


def record(events: Events, amount: Tensor, kept: Tensor, changes: Tensor) -> tuple[Events, Tensor]:
    """Age the events by a sync, and add one of `amount` unless that is 0. Those up to `kept` syncs old are safe.

    Row k of `changes` [rows, *B] is the net change over the last k syncs. It is returned without a forgotten event.
    """
    age, is_used = events.age + 1, events.amount != 0
    is_old, is_free = (is_used & (age > kept)).int(), (~is_used).int()
    old_ones = is_old.sum(0)
    is_last_old, is_first_free = (is_old > 0) & (is_old.cumsum(0) == old_ones), (is_free > 0) & (is_free.cumsum(0) == 1)
    is_taken = (is_last_old | (is_first_free & (old_ones == 0))) & (amount != 0)
    lost, lost_age = (torch.where(is_taken, each, 0).sum(0).int() for each in (events.amount, age))
    row = torch.ones_like(changes).cumsum(0) - 1
    recorded = Events(torch.where(is_taken, 0, age), torch.where(is_taken, amount, events.amount))
    return recorded, changes - lost * (row > lost_age)
