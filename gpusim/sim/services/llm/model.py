"""One step of a fleet of LLM engines, as a fluid of requests. Here times are in seconds.

Ready replicas share the requests evenly. Each spends part of the step on prompts, and the rest on decode iterations,
whose length grows with the batch.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from gpusim.runtime.trees import map_tensors
from gpusim.sim.delays import Delay
from gpusim.sim.params import Params, Value
from gpusim.sim.service import Served, Service
from gpusim.sim.services.llm.batch import NEGLIGIBLE, Running, admit, batch_of, cached, decode, drain_s, times, total
from gpusim.sim.services.llm.costs import Gauges, Limits, Replica, Timings
from gpusim.sim.supply import Fleet
from gpusim.sim.tensors import clamp, full_like
from gpusim.workloads.demand import Arrivals, EpisodeStart
from gpusim.workloads.tokens import Outputs, TokenSums

UNSEEN = 0.01  # Fewer waiting requests than this read as none.
EVENEST = 0.3  # Among many replicas, a batch's variance is this share of its mean. It is fitted to event simulations.


class LlmState(NamedTuple):
    """The requests of a fleet of LLM engines. Each tensor is float64 [*B], and counts are sums over the replicas."""

    queued: Tensor  # requests that wait for a place in a batch
    queued_tokens: TokenSums
    queued_long: dict[str, Outputs]
    running: Running
    token_speed: Tensor  # tokens a second for one request, averaged over a request's life
    waiting_slots: Tensor  # waiting requests, as the engines would report them
    busy_slots: Tensor
    gauges: Gauges


class Latency(NamedTuple):
    """What the distributions of TTFT and TPOT are built from. Each is float32 [*B]."""

    before_prompt_s: Tensor  # the part of TTFT that depends neither on a request's own prompt, nor on the backlog
    variance: Tensor  # the variance of `before_prompt_s`
    decode_s: Tensor  # an iteration with no prompt
    finished: Tensor  # requests that ended in the step
    tpot_s: Tensor
    tpot_variance: Tensor


class LlmParams(NamedTuple):
    """The fields of a `Replica` besides its limits, and the long outputs that the mean request brings."""

    timings: Timings
    mean: TokenSums
    skew: Any
    long: dict[str, Outputs]


@dataclass(frozen=True)
class Llm(Service):
    """A replica's `slots` are the average requests that fill it, and `job_work` is how long one then takes."""

    limits: Limits
    step_s: float

    measurements = (*Service.measurements, *Gauges._fields)
    gauges = ("kv_usage",)
    is_differentiable = scales_capacity = slows_under_load = True
    slots_key = None
    duration_key = "env.profile"
    state_bytes = 1536

    def replica(self, params: Params[Any]) -> Replica:
        return Replica(self.limits, *params.service[:3])

    def initial_load(self, params: Params, start: EpisodeStart) -> tuple[Value, Value]:
        assert start.level is not None
        arrivals = params.arrival_rate * start.level
        return arrivals * (params.job_work / self.slots), arrivals.round()

    def init(self, params: Params, load: Value, gpus: Tensor, start: EpisodeStart) -> LlmState:
        """Start the engines empty, but with the first measurements of the initial load."""
        replica, usual, ready = self.replica(params), params.service, gpus.double()
        batch = replica.steady_batch(ready.clamp_max(load) / ready.clamp_min(1))
        gauges = replica.steady_gauges(batch, 0.0).of_fleet(ready)
        like = (usual.mean, usual.long, {"short": Outputs(0, 0, 0), **usual.long})
        tokens, long, running = tree_map(lambda _: full_like(gpus, 0.0), like)
        queued, waiting = full_like(gpus, 0.0), full_like(gpus, 0.0)
        return LlmState(queued, tokens, _queued(long), running, 1 / gauges.tpot_s, waiting, batch * ready, gauges)

    def serve(
        self, params: Params, state: LlmState, fleet: Fleet, was_ready: Tensor, arrivals: Arrivals
    ) -> tuple[LlmState, Served]:
        replica, step_s = self.replica(params), self.step_s / params.slowdown  # A slower engine has a slower clock.
        repeated: Value = 0.0
        if fleet.lost is not None:
            lost = torch.minimum(fleet.lost, was_ready).double()
            state, repeated = _after_loss(params.service, state, lost / clamp(was_ready, low=1))
            was_ready = was_ready - lost
        ready, count, had = fleet.ready.double(), arrivals.jobs.double(), clamp(was_ready.double(), low=1)
        replicas, released = clamp(ready, low=1), clamp(was_ready.double() - ready, low=0)

        # Released replicas take their running requests with them, and new ones take a share of the rest.
        on_each = times(state.running, 1 / had)
        running, drained = times(on_each, (had - released) / replicas), total(on_each).times(released)

        # The queue and the arrivals form one pool, which is admitted in proportion.
        usual = (replica.mean, _queued(params.service.long))
        arrived = (
            tree_map(count.mul, usual) if arrivals.work is None else (arrivals.work.sums, _queued(arrivals.work.long))
        )
        pool, pooled = state.queued + count, map_tensors(torch.add, (state.queued_tokens, state.queued_long), arrived)
        per_request = 1 / (pool + NEGLIGIBLE)
        mean, long = map_tensors(lambda own, prior: (own + NEGLIGIBLE * prior) * per_request, pooled, usual)
        each = {"short": Outputs(1.0, mean.decoded, mean.context).plus(total(long).times(-1))}
        each |= dict(zip(params.service.long, long.values(), strict=True))
        likely = torch.minimum(pool / replicas, running["short"].requests + count / replicas)
        admission = admit(replica, running, batch_of(running, each, likely, 0.0), mean, step_s, params.capacity)
        admitted = torch.minimum(pool, admission.capacity * ready)
        queued, rate = pool - admitted, admitted / (replicas * step_s)
        in_prefill = rate * admission.prefill_s

        # On one replica a request adds itself to the mean batch. A router evens out the batches of many.
        unevenness = EVENEST + (1 - EVENEST) / replicas
        with_room = unevenness * clamp(1 - running["short"].requests / admission.places, low=0)
        batch = batch_of(running, each, rate * step_s, rate * step_s)
        joined = {name: own.plus(each[name].times(rate * step_s)) for name, own in running.items()}
        decoding = decode(replica, joined, batch, step_s * (1 - in_prefill), in_prefill, with_room)
        in_batch, finished = total(decoding.left).requests, decoding.finished.times(replicas)
        lives = 2 * step_s * torch.maximum(decoding.speed, state.token_speed) / batch.tokens_left
        speed = state.token_speed + (decoding.speed - state.token_speed) * clamp(lives, high=1)

        # Beyond the backlog, a request waits for a place when chance fills the batches, and for others' prompts.
        throughput, short = admission.throughput * replicas, decoding.left["short"].requests * replicas
        for_place = _beyond_places(short + queued - admission.places * ready, short / 2, throughput)
        for_place_s = for_place.chance * for_place.mean
        for_prompts_s, variance = replica.behind_prompts(in_prefill, decoding.iteration_s, in_batch, mean, unevenness)
        # Prompts that arrive during a request's own are computed between its first tokens.
        caught_up_s = in_prefill * unevenness * admission.prefill_s
        latency = Latency(
            before_prompt_s=replica.timings.ttft_overhead_s + for_prompts_s + for_place_s,
            variance=variance + for_place_s * (2 * for_place.mean - for_place_s),
            decode_s=decoding.iteration_s,
            finished=finished.requests + drained.requests,
            tpot_s=1 / speed + caught_up_s * mean.inverse_decoded,
            tpot_variance=replica.tpot_variance(rate, 1 / speed, mean),
        )
        own_s, own_variance = replica.own_prompt(mean, decoding.iteration_s)
        in_cache = sum(map(cached, decoding.left.values()), in_prefill * mean.prompt)
        gauges = Gauges(
            kv_usage=clamp(in_cache / self.limits.kv_cache_tokens, high=1),
            prompt_tokens_per_s=admitted * mean.prompt / self.step_s,
            output_tokens_per_s=(finished.tokens_left + admitted) / self.step_s,
            completions_per_s=finished.requests / self.step_s,
            ttft_s=((state.queued + queued) / (2 * throughput) + latency.before_prompt_s + own_s) * params.slowdown,
            ttft_deviation_s=(latency.variance + own_variance).sqrt() * params.slowdown,
            tpot_s=latency.tpot_s * params.slowdown,
            tpot_deviation_s=latency.tpot_variance.sqrt() * params.slowdown,
        )
        share_left, for_place_count = queued / clamp(pool, low=NEGLIGIBLE), for_place_s * admitted / step_s
        still_queued, still_long = map_tensors(share_left.mul, pooled)
        waiting = queued + torch.where(for_place_count > UNSEEN, for_place_count, 0.0)
        left, busy = times(decoding.left, replicas), in_batch * replicas + in_prefill * ready

        done = finished.plus(drained)
        work_s = admitted * replica.prefill_s(mean) + replica.decoding_work_s(done.tokens_left, done.reads_left)
        chance = clamp(for_place.chance + in_prefill, high=1)
        until_scheduled_s = for_place_s + for_prompts_s / (1 + 2 * in_prefill)
        return LlmState(queued, still_queued, still_long, left, speed, waiting, busy, gauges), Served(
            jobs=admitted - repeated,
            waiting=queued + in_batch * replicas + (latency.before_prompt_s + own_s) * admitted / step_s,
            done=admitted,
            backlog=queued,
            capacity=admission.capacity * ready,
            draining=released * drain_s(replica, on_each) / step_s,
            delay=Delay(chance, (until_scheduled_s + NEGLIGIBLE) / ((chance + NEGLIGIBLE) * step_s)),
            work=(work_s - repeated * replica.prefill_s(replica.mean)) * (self.slots / self.step_s),
            latency=map_tensors(Tensor.float, latency),
            queued=waiting,
        )

    def measure(self, params: Params, state: LlmState, fleet: Fleet) -> dict[str, Tensor]:
        counts = {"queue_size": state.queued, "waiting_slots": state.waiting_slots, "busy_slots": state.busy_slots}
        return counts | {"ready_gpus": fleet.ready} | dict(zip(Gauges._fields, state.gauges, strict=True))

    def with_capacity(self, params: Params, share: Tensor) -> Params:
        """Take away speed and not slots, since near saturation an error in the profile matters most."""
        return params._replace(slowdown=params.slowdown / share)

    def share_of_slots(self, params: Params[float], utilisation: float) -> float:
        """Return the share of slots in use, which is at least one request, since a gauge shows nothing finer."""
        return max(1.0, float(self.replica(params).steady_batch(utilisation))) / self.slots

    def lightest_target(self, params: Params[float]) -> float:
        return min(0.02, self.share_of_slots(params, 0.1) / 2)

    def steady_gauges(self, params: Params[float], requests: float) -> dict[str, Tensor]:
        batch = min(requests, self.slots)
        return self.replica(params).steady_gauges(torch.tensor(batch, dtype=torch.float64), requests - batch)._asdict()


def _after_loss(usual: LlmParams, state: LlmState, share: Tensor) -> tuple[LlmState, Tensor]:
    """Queue this share of the running requests again, with average prompts. Return the state and their number."""
    lost, mean = times(state.running, share), usual.mean
    count, decoded, context = total(lost)
    sums = TokenSums(count * mean.prompt, count * mean.prompt_squared, decoded, context, count * mean.inverse_decoded)
    again = (sums, _queued({name: lost[name] for name in usual.long}))
    tokens, long = map_tensors(torch.add, (state.queued_tokens, state.queued_long), again)
    return LlmState(state.queued + count, tokens, long, times(state.running, 1 - share), *state[4:]), count


def _queued(long: dict[str, Outputs]) -> dict[str, Outputs]:
    """Prefix the names of the queued classes, since a saved state names each tensor once."""
    return {f"queued_{name}": own for name, own in long.items()}


def _beyond_places(excess: Tensor, variance: Tensor, throughput: Tensor) -> Delay:
    """Return the wait that chance adds, if the requests in the fleet less its places are normally distributed."""
    deviation = (variance + NEGLIGIBLE).sqrt()
    distance = clamp(excess.abs() / deviation, high=8)
    # The mean of a normal beyond a point, within 0.3%, gives its tail too.
    curve = 2 * math.pi + (8 - 2 * math.pi) * distance / (distance + 1.6)
    beyond = 2 / (distance + (distance * distance + curve).sqrt())
    chance = (-0.5 * distance * distance).exp() / (math.sqrt(2 * math.pi) * (distance + beyond))
    return Delay(chance, deviation * beyond / throughput)
