"""One CPU kernel makes a run of changes to the weights, such as an optimiser's step and a target network's."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpusim.runtime.kernels import cpu
from gpusim.runtime.kernels.functions import ELEMENTWISE
from gpusim.runtime.kernels.ir import Memory, Op, Program, Row, Unsupported

# The function takes an element of each tensor, and returns new elements for the first few of them. A tensor is as
# large as the first, or is a single number.
Change = tuple[Callable[..., Sequence[Op]], Sequence[Tensor]]


def launch_of(changes: Iterable[Change]) -> cpu.Launch:
    """Return a launch that makes these changes in order."""
    program, memories = Program(), dict[Tensor, Memory]()
    for function, tensors in changes:
        size = tensors[0].numel()
        for each in tensors:
            if each.dtype != torch.float32 or not each.is_contiguous() or each.numel() not in (1, size):
                raise Unsupported("a kernel changes only contiguous float32 tensors of one size")
            memories[each] = memories.get(each) or program.tensor("element", torch.float32)
        # A single number is read before the loops, so that what depends on it alone is computed once.
        numbers = {each: program.load(memories[each], Row()) for each in tensors if each.numel() == 1}
        vectors, rest = divmod(size, cpu.LANES)
        for start, count, width in ((0, vectors, cpu.LANES), (size - rest, rest, 1)):
            own = {each: memories[each]._replace(space="flat" if width > 1 else "element") for each in tensors}
            if count:
                with program.loop(count) as step:
                    row = step * width + start
                    old = (numbers.get(each) or program.load(own[each], row) for each in tensors)
                    for each, new in zip(tensors, function(*old), strict=False):
                        program.store(own[each], row, new)
    return cpu.Launch(cpu.CpuLauncher(program, cpu.LANES), list(memories), cpu.LANES)


def changes_of(name: str, args: list[Any], options: dict[str, Any]) -> list[Change]:
    """Return the changes that this ATen operation makes."""
    if name == "_foreach_add_" and isinstance(args[1], int | float) and not options:
        return [(lambda value: [value + args[1]], [each]) for each in args[0]]
    if name == "_foreach_lerp_" and isinstance(args[2], int | float):
        return [(partial(_lerp, args[2]), pair) for pair in zip(args[0], args[1], strict=True)]
    is_plain = not any(options.get(key) for key in ("weight_decay", "amsgrad", "maximize", "grad_scale", "found_inf"))
    if name == "_fused_adam_" and is_plain and isinstance(options["lr"], Tensor):
        weights, gradients, means, squares, _, counts = args
        adam = partial(_adam, options["beta1"], options["beta2"], options["eps"])
        return [(adam, [*each, options["lr"]]) for each in zip(weights, means, squares, gradients, counts, strict=True)]
    raise Unsupported(f"a kernel has no {name} with these options")


def _lerp(share: float, start: Op, end: Op) -> list[Op]:
    return [ELEMENTWISE["lerp"](start, end, start.like(share))]


def _adam(beta1: float, beta2: float, epsilon: float, *elements: Op) -> list[Op]:
    weight, mean, square, gradient, count, rate = elements

    def correction(beta: float) -> Op:
        return (-ELEMENTWISE["exp"](count.to(torch.float64) * math.log(beta)) + 1).to(torch.float32)

    (mean,), square = _lerp(1 - beta1, mean, gradient), square * beta2 + gradient * (1 - beta2) * gradient
    deviation = square.apply("sqrt") / correction(beta2).apply("sqrt")
    return [weight - rate / correction(beta1) * mean / (deviation + epsilon), mean, square]
