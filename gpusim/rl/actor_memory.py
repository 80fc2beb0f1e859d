"""Find out whether a user's actor remembers its earlier inputs, which would leak from one episode into the next."""

import copy
import inspect
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

ROWS, EARLIER_STEPS = 64, 3  # These are the sizes of the trial's batch and of its past.
_MODULE_KEYS = set(vars(nn.Module())) - {"_buffers"}


def takes_resets(actor: object) -> bool:
    """Return whether the actor has a method `reset` that takes a mask."""
    try:
        inspect.signature(getattr(actor, "reset", None)).bind(None)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False
    return True


def has_memory(actor: nn.Module, num_features: int) -> bool:
    """Return whether earlier inputs change the actor's actions or its state. The actor itself is left as it was.

    An attribute that only holds something of the last call, such as a distribution, is no memory.
    """
    held = [each for each in _state(actor) if isinstance(each, Tensor)]
    device = next((each.device for each in (*actor.parameters(), *held)), torch.device("cpu"))
    # A memory that was made for one number of clusters fits no other batch, so its own sizes are tried too.
    for rows in dict.fromkeys([ROWS, *(size for each in held for size in each.shape[:-1] or each.shape)]):
        inputs = torch.randn(EARLIER_STEPS + 1, rows, num_features, generator=torch.Generator().manual_seed(0))
        try:
            with_past, without = (_after(actor, held, steps.to(device)) for steps in (inputs, inputs[-1:]))
            return len(with_past) != len(without) or not all(map(_is_same, with_past, without))
        except Exception:  # The user's code may raise anything. If the actor is broken, its first real call says so.
            continue
    return False


@torch.no_grad()
def _after(actor: nn.Module, held: list[Tensor], steps: Tensor) -> list[Any]:
    """Show `steps` [steps, rows, features] to a copy of the actor, and return its last actions and its state."""
    trial = copy.deepcopy(actor, {id(each): each.detach().clone() for each in held}).eval()
    for features in steps:
        with torch.random.fork_rng([steps.device] if steps.is_cuda else []):  # Every call gets the same draws.
            actions = trial(features.clone())
    return [actions, *_state(trial)]


def _state(node: Any, depth: int = 4) -> Iterator[Any]:
    """Yield the tensors, arrays and numbers that a module holds besides its weights."""
    if isinstance(node, Tensor | np.ndarray | int | float):
        yield node
    elif isinstance(node, nn.Module) and depth:
        for module in node.modules():
            yield from _state([value for key, value in vars(module).items() if key not in _MODULE_KEYS], depth)
    elif isinstance(node, dict | list | tuple | deque) and depth:
        for each in node.values() if isinstance(node, dict) else node:
            yield from _state(each, depth - 1)


def _is_same(one: Any, other: Any) -> bool:
    one, other = (torch.as_tensor(each).double() for each in (one, other))
    return one.shape == other.shape and torch.allclose(one, other, equal_nan=True)
