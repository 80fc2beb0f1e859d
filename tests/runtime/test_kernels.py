"""Kernels against eager torch, which shares no code with them."""

import math
from functools import partial

import pytest
import torch

from gpusim.runtime import Runtime
from gpusim.runtime.kernels import cuda, functions, kernel
from gpusim.runtime.kernels.cpu import STREAMED_CLUSTERS
from gpusim.runtime.kernels.ir import Unsupported
from gpusim.runtime.kernels.kernel import map_kernel, scan_kernel
from gpusim.runtime.scan import scan
from gpusim.runtime.trees import map_tensors

TABLE = torch.arange(50) ** 2
SPECIAL = [0.0, -0.0, 0.5, 1.5, 2.5, -0.5, -1.0, 1e-20, 1e30, math.inf, -math.inf, math.nan]


def arguments(clusters, rows=5):
    generator = torch.Generator().manual_seed(clusters)
    x, y = torch.randn(2, clusters, generator=generator, dtype=torch.float64) * 20
    odd = torch.tensor(SPECIAL).repeat(clusters)[:clusters]
    i, j = torch.randint(-40, 40, (2, clusters), generator=generator, dtype=torch.int32)
    rows = torch.randint(9, (rows, clusters), generator=generator, dtype=torch.int32)
    return x, y, odd, i, j.long() * 2 + 1, rows, i > 3, torch.tensor(7)


def every_operation(table, x, y, odd, i, j, rows, mask, shared):
    arithmetic = (x + i, i - j, 3 - x, i * 0.1, i / j, i / 7, 1 / y, -i, x.float() * 0.3 + odd, i * mask, shared + i)
    rounding = (odd.round(), odd.floor(), odd.ceil(), odd.trunc(), x.round(decimals=2), x.int(), j.float(), odd.bool())
    limits = (odd.clamp(-1, 2), x.clamp(y, y + 3), i.clamp_min(0.5), odd.clamp_max(1), odd.abs(), odd.sign(), i.sign())
    extremes = (torch.minimum(odd, x), torch.maximum(x, odd), torch.minimum(i, j), torch.lerp(x, y, odd.double() % 1))
    division = (i % 7, j % -4, j // 5, i // -3, x % 15, x % y, x.abs().sqrt())
    logic = (odd < 1, i >= x, i == 0.5, j != i, mask & (x > 0), ~mask | (odd == odd), i ^ 5, ~i, i << 27, j >> 2)
    choices = (torch.where(mask, i, -1), torch.where(mask, 0.25, y), torch.full_like(x, math.inf), i.new_zeros(()))
    windows = (
        torch.cat([i[None], torch.maximum(rows[:-1], i)]),
        torch.stack([row * 2 for row in rows.unbind()]).T,
        rows.gather(0, (j % len(rows))[None])[0],
        rows.scatter(0, (j % len(rows))[None], i[None]),
        rows.cumsum(0),
        rows.cumsum(-2),
        rows.T.cumsum(-1).T + 1,
        (rows > 3).sum(0, dtype=torch.int32),
        rows[1::2] + rows[-1],
        table[i],
        (rows > 3).gather(0, (j % len(rows))[None]),
        rows.short() * 9000,
    )
    return (i + 1,), arithmetic, rounding, limits, extremes, division, logic, choices, windows


def on(device, function, *given):
    """Return the kernel's results on the CPU."""
    return map_tensors(torch.Tensor.cpu, map_kernel(function)(*map_tensors(lambda each: each.to(device), given)))


@pytest.mark.parametrize(("clusters", "rows"), [(1, 5), (300, 80), (STREAMED_CLUSTERS, 5), (STREAMED_CLUSTERS + 3, 5)])
def test_every_operation_rounds_as_eager_does_on_the_cpu(clusters, rows, device):
    """The cases are one lane, rows in loops, stores past the cache, and a last tile that overlaps."""
    given = arguments(clusters, rows)
    expected, got = every_operation(TABLE, *given), on(device, partial(every_operation, TABLE.to(device)), *given)
    torch.testing.assert_close(got, expected, rtol=1e-15, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_exp_is_within_rounding(dtype, device):
    values = torch.cat([torch.linspace(-800, 800, 5001), torch.tensor(SPECIAL)]).to(dtype)
    rounding = torch.finfo(dtype)
    got = on(device, torch.exp, values)
    torch.testing.assert_close(got, values.exp(), rtol=3 * rounding.eps, atol=rounding.tiny, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_log1p_and_rsqrt_are_within_rounding(dtype, device):
    values = torch.cat([torch.logspace(-30, 30, 2000), -torch.logspace(-30, -1e-3, 500), torch.tensor(SPECIAL)]).to(
        dtype
    )
    got = on(device, lambda x: (x.log1p(), x.rsqrt()), values)
    expected = values.double().log1p().to(dtype), values.double().rsqrt().to(dtype)
    torch.testing.assert_close(got, expected, rtol=4 * torch.finfo(dtype).eps, atol=0, equal_nan=True)


def swap_and_shift(carry, scale, value):
    """Each new value reads old ones that an early write would destroy."""
    first, second, window = carry
    return (second, first + window[-1] * scale, torch.cat([value[None], window[:-1]])), (first, window * 2)


@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize(("clusters", "period"), [(1, 1), (21, 3), (50, 50)])
def test_a_scan_shares_its_inputs_among_clusters(clusters, period, rows, device):
    generator = torch.Generator().manual_seed(0)
    first, second, scale, *window = torch.randn(3 + rows, clusters, generator=generator).to(device)
    carry, values = (first, second, torch.stack(window)), torch.randn(90, period, generator=generator).to(device)
    expected = scan(swap_and_shift, carry, scale, values.repeat(1, clusters // period))
    torch.testing.assert_close(scan_kernel(swap_and_shift)(carry, scale, values), expected, rtol=0, atol=0)


def test_a_scan_updates_only_what_is_read_or_is_needed_in_some_later_step(device):
    def relay(carry, _, value):
        first, second, third, shown, unread = carry
        return (first + value, first, second, shown + 1, unread + third), shown

    carry, values = tuple(torch.zeros(5, 20, device=device)), torch.ones(7, 20, device=device)
    result, outputs = scan_kernel(relay, lambda carry: carry[2])(carry, None, values)
    assert [each.unique().tolist() for each in result] == [[7], [6], [5], [7], [0]]
    assert outputs[:, 0].tolist() == list(range(7))


@pytest.mark.cuda
def test_a_small_scan_runs_on_the_cpu_and_returns_to_its_device(monkeypatch):
    monkeypatch.setattr(kernel, "FEWEST_CUDA_CLUSTERS", 128)
    monkeypatch.delattr(cuda, "CudaLauncher")
    table = TABLE.cuda()

    def body(total, _, index):
        return total + table[index], total

    arguments = torch.zeros(3, dtype=torch.int64, device="cuda"), None, torch.arange(30, device="cuda").view(10, 3)
    torch.testing.assert_close(scan_kernel(body)(*arguments), scan(body, *arguments))


def test_a_shared_result_is_written_when_threads_share_the_tiles(monkeypatch):
    monkeypatch.setattr(kernel.backend(kernel.CPU), "THREAD_WORK", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    (count,), values = map_kernel(lambda x, n: ((n + 1,), x * n))(torch.arange(100), torch.tensor(7))
    assert count == 8 and values.tolist() == list(range(0, 700, 7))


def test_a_dict_s_order_does_not_matter():
    difference, one, zero = map_kernel(lambda each: (each["a"] - each["b"],)), torch.ones(1), torch.zeros(1)
    assert [difference(each)[0].item() for each in ({"a": one, "b": zero}, {"b": zero, "a": one})] == [1, 1]


def test_a_quotient_that_is_rounded_raises_no_false_alarm(device):
    multiples = torch.arange(200.0) * 7
    assert on(device, lambda x: ((x / 7).ceil(),), multiples)[0].tolist() == list(range(200))


def test_a_kernel_that_disagrees_with_eager_mode_is_not_used(device, monkeypatch, caplog):
    monkeypatch.setitem(functions.ELEMENTWISE, "sub", functions.ELEMENTWISE["add"])
    function = Runtime(device, "auto").compile_fn(lambda x: (x - 1,), eager_s=99, is_pure=True)
    assert [function(torch.ones(3, device=device))[0].sum() for _ in range(2)] == [0, 0]
    assert caplog.messages == ["running eagerly, as compiling failed: a kernel disagrees with eager mode"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sin(),
        lambda x: x + x.sum(),
        lambda x: x - x[0],
        lambda x: x.cumsum(0),
        lambda x: x.add_(1),
        lambda x: torch.rand_like(x),
        lambda x: torch.cat([x[1:], x[:1]]),
        lambda x: (x[None] * x[:, None]).sum(0),
        lambda x: x + torch.ones(300),
        lambda x: torch.add(x, x, alpha=2),
        lambda x: x.div(2, rounding_mode="floor"),
        lambda x: x.half(),
        lambda x: x.view(torch.int32),
        lambda x: x if x[0] > 0 else -x,
        lambda x: torch.stack([x, x]).flatten()[:300],
    ],
)
def test_what_has_no_kernel_is_refused(function):
    with pytest.raises(Unsupported):
        map_kernel(lambda x: (function(x),))(torch.ones(300))


@pytest.mark.parametrize(
    "keep", [lambda x: x, lambda x: x[2:], lambda x: x.numpy(), torch.Tensor.share_memory_, torch.from_dlpack]
)
def test_a_buffer_is_reused_only_when_nothing_refers_to_it(keep):
    double = map_kernel(lambda x: (x * 2,))
    kept = keep(double(torch.ones(8))[0])
    addresses = {double(torch.full((8,), float(value)))[0].data_ptr() for value in range(9)}
    assert (set(kept.tolist()), len(addresses)) == ({2}, 1)
