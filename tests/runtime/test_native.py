"""Native kernels against eager torch, which shares no code with them."""

import math
from pathlib import Path

import pytest
import torch

import gpusim
from gpusim.runtime.native import library
from gpusim.runtime.native.kernel import STREAMED_CLUSTERS, native_map
from gpusim.runtime.native.lowering import Unsupported

TABLE = torch.arange(50) ** 2
SPECIAL = [0.0, -0.0, 0.5, 1.5, 2.5, -0.5, -1.0, 1e-20, 1e30, math.inf, -math.inf, math.nan]


def arguments(clusters):
    generator = torch.Generator().manual_seed(clusters)
    x, y = torch.randn(2, clusters, generator=generator, dtype=torch.float64) * 20
    odd = torch.tensor(SPECIAL).repeat(clusters)[:clusters]
    i, j = torch.randint(-40, 40, (2, clusters), generator=generator, dtype=torch.int32)
    rows = torch.randint(9, (5, clusters), generator=generator, dtype=torch.int32)
    return x, y, odd, i, j.long() * 2 + 1, rows, i > 3, torch.tensor(7)


def every_operation(x, y, odd, i, j, rows, mask, shared):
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
        rows.gather(0, (j % 5)[None])[0],
        rows.scatter(0, (j % 5)[None], i[None]),
        rows.cumsum(0),
        rows.cumsum(-2),
        rows.T.cumsum(-1).T + 1,
        (rows > 3).sum(0, dtype=torch.int32),
        rows[1::2] + rows[-1],
        TABLE[i],
    )
    return (i + 1,), arithmetic, rounding, limits, extremes, division, logic, choices, windows


@pytest.mark.parametrize("clusters", [1, 300, STREAMED_CLUSTERS + 3])
def test_every_operation_rounds_as_eager_does(clusters):
    """The sizes are a short tile, a last tile that overlaps, and threads that write past the cache."""
    given = arguments(clusters)
    expected, got = every_operation(*given), native_map(every_operation)(*given)
    torch.testing.assert_close(got, expected, rtol=1e-15, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_exp_is_within_rounding(dtype):
    values = torch.cat([torch.linspace(-800, 800, 5001), torch.tensor(SPECIAL)]).to(dtype)
    rounding = torch.finfo(dtype)
    got = native_map(torch.exp)(values)
    torch.testing.assert_close(got, values.exp(), rtol=3 * rounding.eps, atol=rounding.tiny, equal_nan=True)


def test_log1p_and_rsqrt_are_within_float32_rounding():
    values = torch.cat([torch.logspace(-30, 30, 2000), -torch.logspace(-30, -1e-3, 500), torch.tensor(SPECIAL)])
    got = native_map(lambda x: (x.log1p(), x.rsqrt()))(values)
    expected = values.double().log1p().float(), values.double().rsqrt().float()
    torch.testing.assert_close(got, expected, rtol=5e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sin(),
        lambda x: x + x.sum(),
        lambda x: x - x[0],
        lambda x: x.cumsum(0),
        lambda x: x.add_(1),
        lambda x: torch.add(x, x, alpha=2),
        lambda x: x.div(2, rounding_mode="floor"),
        lambda x: x.half(),
        lambda x: x.view(torch.int32),
        lambda x: x if x[0] > 0 else -x,
        lambda x: torch.stack([x, x]).flatten()[:300],
    ],
)
def test_what_has_no_native_form_is_refused(function):
    with pytest.raises(Unsupported):
        native_map(lambda x: (function(x),))(torch.ones(300))


@pytest.mark.parametrize(
    "keep", [lambda x: x, lambda x: x[2:], lambda x: x.numpy(), torch.Tensor.share_memory_, torch.from_dlpack]
)
def test_a_buffer_is_reused_only_when_nothing_refers_to_it(keep):
    double = native_map(lambda x: (x * 2,))
    kept = keep(double(torch.ones(8))[0])
    addresses = {double(torch.full((8,), float(value)))[0].data_ptr() for value in range(9)}
    assert (set(kept.tolist()), len(addresses)) == ({2}, 1)


def test_a_second_run_builds_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    build, built = library.build, []
    monkeypatch.setattr(library, "build", lambda *given: built.append(build(*given)))
    for seed in (0, 1):
        gpusim.make_env("easy", 4, "cpu", seed, ["compile=true"]).step(torch.zeros(4))
    assert (len(built), [path.suffix for path in Path(tmp_path, "gpusim").iterdir()]) == (1, [".so"])
