"""One CPU kernel makes a run of changes to the weights, such as an optimiser's step and a target network's."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpusim.runtime.kernels import cpu
from gpusim.runtime.kernels.functions import ELEMENTWISE
from gpusim.runtime.kernels.ir import Op, Program, Row, Unsupported

# The function takes an element of each tensor, and returns new elements for the first few of them.
Change = tuple[Callable[..., Sequence[Op]], Sequence[Tensor]]


def launch_of(changes: Iterable[Change]) -> Callable[[], None]:
    """Return a call that makes these changes in order. A tensor is as large as its change's first, or is one number."""
    program, tensors = Program(), list[Tensor]()
    for function, operands in changes:
        size = operands[0].numel()
        if any(each.dtype != torch.float32 or not each.is_contiguous() or each.numel() not in (1, size) for each in operands):
            raise Unsupported("a kernel changes only contiguous float32 tensors of one size")
        tensors += operands
        memories = [program.tensor("flat", torch.float32) for _ in operands]
        pairs = zip(memories, operands, strict=True)
        numbers = {memory: program.load(memory._replace(space="element"), Row()) for memory, each in pairs if each.numel() == 1}
        vectors, rest = divmod(size, cpu.LANES)
        for space, start, count, width in (("flat", 0, vectors, cpu.LANES), ("element", size - rest, rest, 1)):
            if count:
                with program.loop(count) as step:
                    row, own = step * width + start, [each._replace(space=space) for each in memories]
                    old = (numbers.get(memory) or program.load(each, row) for memory, each in zip(memories, own, strict=True))
                    for memory, new in zip(own, function(*old), strict=False):
                        program.store(memory, row, new)
    return partial(cpu.CpuLauncher(program, cpu.LANES), tensors, cpu.LANES, 1, 1)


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
