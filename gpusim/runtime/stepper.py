"""A scan of one cluster, behind a C function, so that other compiled code can drive it a step at a time."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusim.runtime import Runtime
from gpusim.runtime.budget import CompileBudget
from gpusim.runtime.kernels.cpu import CpuLauncher
from gpusim.runtime.kernels.kernel import CPU, ScanKernel
from gpusim.runtime.scan import Body
from gpusim.runtime.trees import layout_of, map_tensors, tensors_in

STEP_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64)
EAGER_STEP_S = 1e-3


class Bound(NamedTuple):
    """`function(argument)` reads `inputs`, writes `outputs`, and keeps the carry. 0 is success."""

    function: Any
    argument: int
    raise_if_failed: Callable[[], None]
    memory: object = None  # The function points to this memory, which must outlive it.


class Stepper:
    """The body takes one float64 tensor [inputs, 1] a step, and gives one [outputs, 1]."""

    def __init__(self, runtime: Runtime, body: Body[Any], is_pure: bool) -> None:
        self.body, self.is_pure = body, is_pure
        self._kernels: dict[object, ScanKernel] = {}
        self._compiled = runtime.or_eager(lambda: self._bind_kernel, self._bind_python, False, self._bind_python)
        self._budget = CompileBudget(runtime.compile)

    def bind(self, carry: Any, constants: Any, inputs: np.ndarray, outputs: np.ndarray, steps: int) -> Bound:
        """Return the C function for one run. About `steps` are to come, in this run and in those that follow it."""
        pays = self._budget.expect(steps * EAGER_STEP_S).pays(is_kernel=True)
        bind = self._compiled if self.is_pure and pays else self._bind_python
        return bind(carry, constants, torch.from_numpy(inputs)[:, None], torch.from_numpy(outputs)[:, None])

    def _bind_kernel(self, carry: Any, constants: Any, inputs: Tensor, outputs: Tensor) -> Bound:
        carry, constants = map_tensors(lambda each: each.contiguous().clone(), (carry, constants))
        arguments = (carry, constants, inputs[None])
        if (key := layout_of(arguments)) not in self._kernels:
            self._kernels[key] = ScanKernel(self.body, arguments, CPU, partial(CpuLauncher, lanes=1))
        kernel = self._kernels[key]
        launcher = kernel.launcher
        assert isinstance(launcher, CpuLauncher)
        tensors = [*tensors_in(arguments), *kernel.captured, outputs, *tensors_in(carry)]  # The carry changes in place.
        block, scratch = launcher.launch_block(tensors, clusters=1, steps=1, period=1)
        function = ctypes.cast(launcher.function, STEP_FUNCTION)
        return Bound(function, block.buffer_info()[0], lambda: None, (block, scratch, tensors))

    def _bind_python(self, carry: Any, constants: Any, inputs: Tensor, outputs: Tensor) -> Bound:
        errors: list[BaseException] = []
        device = tensors_in(carry)[0].device

        def step(_: int) -> int:
            nonlocal carry
            try:
                carry, result = self.body(carry, constants, inputs.to(device, copy=True))
                outputs.copy_(result)
            except BaseException as error:  # No exception can pass through C, not even Ctrl-C.
                errors.append(error)
            return len(errors)

        def raise_if_failed() -> None:
            if errors:
                raise errors[0]

        return Bound(STEP_FUNCTION(step), 0, raise_if_failed)
