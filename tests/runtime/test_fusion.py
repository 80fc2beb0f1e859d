"""A fused update against the same update in eager torch, with torch's own Adam."""

import pytest
import torch

from gpusim.rl.networks import Adam, mlp, polyak_update
from gpusim.runtime.kernels import cpu
from gpusim.runtime.kernels.fusion import fused
from tests.recorded_graphs import Launches


class Fit:
    def __init__(self, copies=None, dtype=torch.float32):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.network, self.target = (mlp(5, 2, [19], copies).to(dtype) for _ in range(2))
        self.optimiser = Adam(self.network.parameters(), 0.01)

    def update(self, inputs, wanted):
        errors = self.network(inputs) - wanted
        self.optimiser.minimise(errors.square().mean())
        polyak_update(self.target, self.network, 0.3)
        return errors.detach()

    def state(self):
        return [each.state_dict() for each in (self.network, self.target, self.optimiser)]


def batches(size, count, dtype=torch.float32):
    generator = torch.Generator().manual_seed(size)
    return [torch.randn(size, 7, generator=generator, dtype=dtype).split([5, 2], 1) for _ in range(count)]


@pytest.mark.parametrize(
    ("size", "copies", "lanes", "dtype"),
    [
        (192, None, 8, torch.float32),
        (128, 3, 16, torch.float32),
        (37, None, 8, torch.float32),
        (64, None, 8, torch.float64),
    ],
    ids=["several runs", "wide vectors and copies", "torch makes the sums", "torch changes the weights"],
)
def test_updates_equal_eager_ones_and_keep_their_results(size, copies, lanes, dtype, monkeypatch):
    monkeypatch.setattr(cpu, "LANES", lanes)
    eager, own, given = Fit(copies, dtype), Fit(copies, dtype), batches(size, 6, dtype)
    update = fused(own.update)
    torch.testing.assert_close([update(*each) for each in given], [eager.update(*each) for each in given])
    torch.testing.assert_close(own.state(), eager.state(), rtol=1e-4, atol=1e-7)


def test_torch_only_copies_the_batch_in_and_the_result_out():
    update, (batch,) = fused(Fit().update), batches(192, 1)
    update(*batch)
    with Launches() as seen:
        update(*batch)
    assert [str(each[0]) for each in seen.operations] == ["aten._foreach_copy_.default", "aten.clone.default"]


def test_neither_more_threads_nor_weights_that_move_change_a_bit(monkeypatch):
    monkeypatch.setattr(cpu, "THREAD_WORK", 1)
    fits, threads = (Fit(), Fit()), torch.get_num_threads()
    updates = [fused(each.update) for each in fits]
    try:
        for number, batch in enumerate(batches(192, 3)):
            for update, count in zip(updates, (1, 2), strict=True):
                torch.set_num_threads(count)
                update(*batch)
            if number == 0:
                fits[1].network.share_memory()
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(fits[0].state(), fits[1].state(), rtol=0, atol=0)
