import pytest
import torch

from gpusim.runtime import Runtime, scan
from gpusim.runtime.adjoint import Adjoint
from gpusim.runtime.trees import map_tensors
from gpusim.sim.source import Source
from gpusim.sim.state import initial_state, observe
from gpusim.sim.step import step
from tests.helpers import problem

FLEETS, STEPS = 24, 20


@pytest.mark.parametrize("compile", [False, True])
def test_the_backward_scan_gives_the_gradient_of_plain_autograd(compile, device, monkeypatch):
    monkeypatch.delattr(scan, "compiled")  # so that only a kernel can pass
    spec = problem("env=inference", "workload.days=0.1", "env.cold_start_s=45", f"device={device}").spec
    runtime, model, params = Runtime(device, compile), spec.model, spec.params
    generator = runtime.generator(0, "test")
    restart = Source(spec, FLEETS, generator).restart()
    first = initial_state(model, params, (FLEETS,), restart.start)
    first = first._replace(supply=map_tensors(torch.Tensor.float, first.supply))
    _, arrivals = spec.demand.draw(restart.cursor, params.arrival_rate, STEPS, range(99), generator)
    weights, offsets = (
        torch.randn(shape, generator=generator, device=device) for shape in ((9, 2), (STEPS, 2, FLEETS))
    )

    def body(state, params, arrivals, offsets):
        actions = ((observe(model, params, state)["policy"] @ weights).T + offsets).tanh()
        state, outcome = step(model, params, state, actions[0] - 0.5 * actions[1], arrivals)
        return state, -outcome.reward, state.supply.active_gpus

    found = Adjoint(runtime, body)(first, params, arrivals, offsets)
    state, total, sizes = first, 0, []
    for number, offset in enumerate(offsets.requires_grad_()):
        state, cost, size = body(state, params, arrivals.at(number), offset)
        total, sizes = total + cost, [*sizes, size]
    (expected,) = torch.autograd.grad(total.sum(), offsets)
    assert (expected < -0.1).any() and (expected > 0.1).any()
    own = found.gradients, found.costs.sum(0), found.outputs
    torch.testing.assert_close(own, (expected, total, torch.stack(sizes)), rtol=2e-3, atol=1e-3)
