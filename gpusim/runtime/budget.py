"""The one place that decides whether compiling pays."""

from typing import Literal, Self

KERNEL_COMPILE_S, TORCH_COMPILE_S = 0.3, 30.0  # Compiling takes about this long.


class CompileBudget:
    """Adds up the time that one function is expected to take eagerly. Compiling pays once it would take less.

    The times are estimates, and no clock is read, so that a run switches at the same call on any machine.
    """

    def __init__(self, compile: bool | Literal["auto"]) -> None:
        self.compile, self.eager_s, self.runs = compile, 0.0, 0

    def expect(self, eager_s: float) -> Self:
        self.eager_s, self.runs = self.eager_s + eager_s, self.runs + 1
        return self

    def pays(self, is_kernel: bool) -> bool:
        """Return whether to build a native kernel, or with `is_kernel=False` whether to use torch.compile."""
        if self.compile != "auto":
            return self.compile
        return self.eager_s > (KERNEL_COMPILE_S if is_kernel else TORCH_COMPILE_S)
