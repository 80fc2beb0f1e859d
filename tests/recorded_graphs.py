"""A stand-in for CUDA graphs on the CPU. A replay repeats the captured operations on the same tensors."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Launches(TorchDispatchMode):
    """Keeps each operation that would be a launch on CUDA: all but views and allocations."""

    def __init__(self):
        super().__init__()
        self.operations, self.results = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.results.append(result)  # A graph keeps all the memory that its capture used.
        assert function is not torch.ops.aten._local_scalar_dense.default, "a wait for the device"
        if not function.is_view and "empty" not in str(function) and "_unsafe_view" not in str(function):
            self.operations.append((function, args, kwargs or {}, result))
        return result


class RecordedGraph(Launches):
    replays = 0

    def replay(self):
        self.replays += 1
        if self.replays == 1:  # Unlike a real capture, this one did the work.
            return
        with torch.no_grad(), torch.utils._python_dispatch._disable_current_modes():
            for function, args, kwargs, captured in self.operations:
                for old, new in zip(tree_leaves(captured), tree_leaves(function(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.data.copy_(new)


def capture(function, device, generators):
    with RecordedGraph() as graph:
        return function(), graph
