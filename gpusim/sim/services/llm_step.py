"""One step of a fleet of LLM engines, as a fluid of requests. Here times are in seconds.

Ready replicas share the requests evenly. Each spends part of the step on prompts, and the rest on decode iterations,
whose length grows with the batch. Running requests end at a constant rate for each token that they generate.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.runtime.trees import map_tensors
from gpusim.sim.delays import Delay
from gpusim.sim.params import Params, Value, clamp, full_like
from gpusim.sim.service import METRICS, Observation, Served, Service
from gpusim.sim.services.llm_costs import Gauges, Replica
from gpusim.sim.supply import Fleet
from gpusim.workloads.demand import Arrivals, EpisodeStart
from gpusim.workloads.tokens import TokenSums

NEGLIGIBLE = 1e-6  # requests. Means are taken with this many average requests added, so that none divides by 0
EVENEST = 0.3  # the variance of a batch over its mean, among many replicas; fitted to the replay
EULER = math.exp(0.5772)  # the nth harmonic number is near log(1 + EULER n)


class Running(NamedTuple):
    """Requests that decode."""

    requests: Tensor
    tokens_left: Tensor  # that they have yet to generate
    reads_left: Tensor  # cached tokens that those will read

    def times(self, factor: Tensor) -> "Running":
        return Running(*(each * factor for each in self))

    def joined_by(self, count: Tensor, mean: TokenSums) -> tuple[Tensor, Tensor]:
        """-> the tokens that one request then has left, and the context of one token."""
        count = count + NEGLIGIBLE
        tokens = self.tokens_left + count * mean.decoded
        return tokens / (self.requests + count), (self.reads_left + count * mean.context) / tokens


class LlmState(NamedTuple):
    """Each float64 [*B], summed over the fleet."""

    queued: Tensor  # requests that wait for a place in a batch
    queued_tokens: TokenSums
    running: Running
    token_speed: Tensor  # tokens a second for one request, averaged over a request's life
    waiting_slots: Tensor  # as the engines would report them
    busy_slots: Tensor
    gauges: Gauges


class Latency(NamedTuple):
    """What the distributions of TTFT and TPOT are built from. Each is float32 [*B]."""

    before_prompt_s: Tensor  # the part of TTFT that depends neither on a request's own prompt, nor on the backlog
    variance: Tensor  # of that
    decode_s: Tensor  # an iteration with no prompt
    finished: Tensor  # requests
    tpot_s: Tensor
    tpot_variance: Tensor


class _Admission(NamedTuple):
    """Of one replica."""

    places: Tensor  # in its batch
    capacity: Tensor  # requests that it can admit in this step
    prefill_s: Tensor  # for each, with what evictions will make it compute again
    throughput: Tensor  # requests a second, if it stayed full


class _Decoding(NamedTuple):
    """Of one replica."""

    left: Running  # at the end of the step
    finished: Running
    iteration_s: Tensor  # with no prompt, for a request that is in it
    speed: Tensor  # tokens a second for that request


class Llm(Service):
    """A replica's `slots` are the average requests that fill it, and `job_work` is how long one then takes."""

    differentiable = scales_capacity = True
    metrics = (*METRICS, *Gauges._fields)
    state_bytes = 1024
    lightest_target = 0.02

    def __init__(self, replica: Replica, step_s: float) -> None:
        self.profile, self.replica, self.step_s = replica.profile, replica, step_s
        self.slots, self.waiting_work = replica.slots, replica.work_s(replica.mean) / step_s
        self.job_work = self.slots * self.waiting_work

    def opening(self, params: Params, start: EpisodeStart) -> tuple[Value, Value]:
        assert start.level is not None
        arrivals = params.arrival_rate * start.level
        return arrivals * self.waiting_work, arrivals.round()

    def init(self, load: Value, gpus: Tensor, start: EpisodeStart) -> LlmState:
        """The engines open empty, but their first measurements are those of the opening load."""
        ready = gpus.double()
        batch = self.replica.steady_batch(ready.clamp_max(load) / ready.clamp_min(1))
        gauges = self.replica.steady_gauges(batch, 0.0).of_fleet(ready)
        queued, waiting, *zeros = (full_like(gpus, 0.0) for _ in range(10))
        return LlmState(
            queued, TokenSums(*zeros[:5]), Running(*zeros[5:]), 1 / gauges.tpot_s, waiting, batch * ready, gauges
        )

    def serve(
        self, params: Params, state: LlmState, fleet: Fleet, was_ready: Tensor, arrivals: Arrivals
    ) -> tuple[LlmState, Served]:
        replica, step_s = self.replica, self.step_s / params.slowdown  # a slower engine runs on a slower clock
        repeated = None
        if fleet.lost is not None:
            lost = torch.minimum(fleet.lost, was_ready).double()
            (state, repeated), was_ready = self._after_loss(state, lost / clamp(was_ready, low=1)), was_ready - lost
        ready, count = fleet.ready.double(), arrivals.jobs.double()
        replicas, released = clamp(ready, low=1), clamp(was_ready.double() - ready, low=0)

        # Released replicas take their running requests with them, and new ones take a share of the rest.
        on_each = state.running.times(1 / clamp(was_ready.double(), low=1))
        running, drained = (
            on_each.times((clamp(was_ready.double(), low=1) - released) / replicas),
            on_each.times(released),
        )

        # The queue and the arrivals form one pool, which is admitted in proportion.
        arrived = TokenSums(*(count * each for each in replica.mean)) if arrivals.work is None else arrivals.work.sums
        pool, pooled = state.queued + count, map_tensors(torch.add, state.queued_tokens, arrived)
        per_request = 1 / (pool + NEGLIGIBLE)
        mean = map_tensors(lambda own, usual: (own + NEGLIGIBLE * usual) * per_request, pooled, replica.mean)
        likely = torch.minimum(pool / replicas, running.requests + count / replicas)
        admission = self._admission(running, likely, mean, step_s, params.capacity)
        admitted = torch.minimum(pool, admission.capacity * ready)
        queued, rate = pool - admitted, admitted / (replicas * step_s)
        in_prefill = rate * admission.prefill_s

        # On one replica a request adds itself to the mean batch. A router evens out the batches of many.
        unevenness = EVENEST + (1 - EVENEST) / replicas
        with_room = unevenness * clamp(1 - running.requests / admission.places, low=0)
        decoding = self._decode(running, rate * step_s, mean, step_s, in_prefill, with_room)
        left, finished = decoding.left.times(replicas), decoding.finished.times(replicas)
        lives = (
            2 * step_s * torch.maximum(decoding.speed, state.token_speed) / running.joined_by(rate * step_s, mean)[0]
        )
        speed = state.token_speed + (decoding.speed - state.token_speed) * clamp(lives, high=1)

        # Waits beyond the backlog: for a place, when chance fills the batches; and for other requests' prompts.
        throughput = admission.throughput * replicas
        for_place = _beyond_places(left.requests + queued - admission.places * ready, left.requests / 2, throughput)
        for_place_s = for_place.chance * for_place.mean
        for_prompts_s, variance = replica.behind_prompts(
            in_prefill, decoding.iteration_s, decoding.left.requests, mean, unevenness
        )
        latency = Latency(
            before_prompt_s=self.profile.ttft_overhead_s + for_prompts_s + for_place_s,
            variance=variance + for_place_s * (2 * for_place.mean - for_place_s),
            decode_s=decoding.iteration_s,
            finished=finished.requests + drained.requests,
            tpot_s=1 / speed,
            tpot_variance=replica.tpot_variance(rate, 1 / speed, mean),
        )
        own_s, own_variance = replica.own_prompt(mean, decoding.iteration_s)
        context = decoding.left.reads_left / (decoding.left.tokens_left + NEGLIGIBLE)
        gauges = Gauges(
            kv_usage=(decoding.left.requests * context + in_prefill * mean.prompt) / self.profile.kv_cache_tokens,
            prompt_tokens_per_s=admitted * mean.prompt / self.step_s,
            output_tokens_per_s=(finished.tokens_left + admitted) / self.step_s,
            completions_per_s=finished.requests / self.step_s,
            ttft_s=((state.queued + queued) / (2 * throughput) + latency.before_prompt_s + own_s) * params.slowdown,
            ttft_deviation_s=(latency.variance + own_variance).sqrt() * params.slowdown,
            tpot_s=latency.tpot_s * params.slowdown,
            tpot_deviation_s=latency.tpot_variance.sqrt() * params.slowdown,
        )
        share_left = queued / clamp(pool, low=NEGLIGIBLE)
        still_queued = TokenSums(*(each * share_left for each in pooled))
        waiting, busy = queued + for_place_s * admitted / step_s, left.requests + in_prefill * ready

        work_s = admitted * replica.prefill_s(mean) + replica.decoding_work_s(
            finished.tokens_left + drained.tokens_left, finished.reads_left + drained.reads_left
        )
        jobs, work_s = (admitted, work_s) if repeated is None else (admitted - repeated[0], work_s - repeated[1])
        chance = clamp(for_place.chance + in_prefill, high=1)
        until_scheduled_s = for_place_s + for_prompts_s / (1 + 2 * in_prefill)
        return LlmState(queued, still_queued, left, speed, waiting, busy, gauges), Served(
            jobs=jobs,
            waiting=queued + left.requests + (latency.before_prompt_s + own_s) * admitted / step_s,
            done=admitted,
            backlog=queued,
            capacity=admission.capacity * ready,
            draining=released * self._drain_s(on_each) / step_s,
            delay=Delay(chance, (until_scheduled_s + NEGLIGIBLE) / ((chance + NEGLIGIBLE) * step_s)),
            work=work_s * (self.slots / self.step_s),
            latency=map_tensors(Tensor.float, latency),
        )

    def measure(self, params: Params, state: LlmState, fleet: Fleet) -> dict[str, Tensor]:
        counts = {"queue_size": state.queued, "waiting_slots": state.waiting_slots, "busy_slots": state.busy_slots}
        return counts | {"ready_gpus": fleet.ready} | dict(zip(Gauges._fields, state.gauges, strict=True))

    def load(self, obs: Observation) -> Tensor:
        return obs["incoming_jobs"] * self.waiting_work

    def weakened(self, params: Params, share: float) -> Params:
        """Near saturation an error in the profile matters most, so it is speed that the fleet loses."""
        return params._replace(slowdown=1 / (1 - share))

    def share_of_slots(self, utilisation: float) -> float:
        return float(self.replica.steady_batch(utilisation) / self.slots)

    def steady_gauges(self, requests: float) -> dict[str, Tensor]:
        batch = min(requests, self.slots)
        return self.replica.steady_gauges(torch.tensor(batch, dtype=torch.float64), requests - batch)._asdict()

    def _after_loss(self, state: LlmState, share: Tensor) -> tuple[LlmState, tuple[Tensor, Tensor]]:
        """This share of the running requests queues again, as average ones -> their number and the work that adds."""
        lost, mean = state.running.times(share), self.replica.mean
        tokens = map_tensors(lambda own, usual: own + lost.requests * usual, state.queued_tokens, mean)
        added_s = lost.requests * self.replica.work_s(mean) - self.replica.decoding_work_s(*lost[1:])
        after = LlmState(state.queued + lost.requests, tokens, state.running.times(1 - share), *state[3:])
        return after, (lost.requests, added_s)

    def _admission(self, running: Running, likely: Tensor, mean: TokenSums, step_s: Value, share: Value) -> _Admission:
        """Into the places that are free or come free in the step, as fast as prompts can be computed.

        How fast they come free depends on what is admitted, for which `likely` requests stand in.
        """
        profile, (tokens, context) = self.profile, running.joined_by(likely, mean)
        (places, fit), per_request_s = (
            self.replica.most_running(share, context, mean),
            self.replica.per_decoding_s(context),
        )
        evicting = clamp(10 * (running.requests / fit - 0.9), 0, 1) * (-places / tokens).exp()
        prefill_s = self.replica.prefill_s(mean) + profile.prompt_token_s * tokens * evicting
        decoding_s = tokens * (profile.iteration_s + per_request_s * places)  # of one request, in a full batch
        per_lifetime = 1 / (decoding_s + places * prefill_s)
        by_places = ((places - running.requests) * decoding_s + places * step_s) * per_lifetime
        chunks = mean.prompt / clamp(profile.max_num_batched_tokens - running.requests, low=1)
        by_prompts = step_s / (prefill_s + chunks * (profile.iteration_s + per_request_s * running.requests))
        return _Admission(places, clamp(torch.minimum(by_places, by_prompts), low=0), prefill_s, places * per_lifetime)

    def _decode(
        self,
        running: Running,
        admitted: Tensor,
        mean: TokenSums,
        step_s: Value,
        in_prefill: Tensor,
        unevenness: Tensor,
    ) -> _Decoding:
        """The batch at the step's end sets the speed throughout (implicit Euler), which gives a quadratic."""
        iteration_s, (tokens, context) = self.profile.iteration_s, running.joined_by(admitted, mean)
        per_request_s, batch = self.replica.per_decoding_s(context), running.requests + admitted
        fixed_s, token_s = iteration_s + per_request_s * unevenness, step_s * (1 - in_prefill) / tokens
        linear = fixed_s + token_s - per_request_s * batch
        left = 2 * fixed_s * batch / (linear + (linear * linear + 4 * fixed_s * per_request_s * batch).sqrt())
        # No replica outruns a full one. The hindsight bound relies on that.
        at_full_speed = token_s / (per_request_s + iteration_s / self.replica.most_running(1.0, context, mean)[0])
        left = torch.maximum(left, batch - at_full_speed)
        left = torch.where(left > NEGLIGIBLE, left, 0.0)

        others = torch.maximum(left - 1 + unevenness, left * unevenness)  # in a request's batch
        own_iteration_s = iteration_s + per_request_s * (others + 1)
        stalled = in_prefill * others / (left + NEGLIGIBLE)  # its own prompt does not hold up its tokens
        one = Running(torch.ones_like(left), tokens, tokens * context)
        return _Decoding(one.times(left), one.times(batch - left), own_iteration_s, (1 - stalled) / own_iteration_s)

    def _drain_s(self, batch: Running) -> Tensor:
        """Until its last request ends. It shrinks a request at a time, each time when the first of those left ends."""
        profile = self.profile
        iterations = batch.tokens_left * (EULER * batch.requests).float().log1p() / (batch.requests + NEGLIGIBLE)
        own_s = batch.tokens_left * profile.decode_request_s + batch.reads_left * profile.context_token_s
        return iterations * profile.iteration_s + own_s


def _beyond_places(excess: Tensor, variance: Tensor, throughput: Tensor) -> Delay:
    """The requests in the fleet, less its places, are normal. This is the wait that chance adds to that of the mean."""
    deviation = (variance + NEGLIGIBLE).sqrt()
    distance = clamp(excess.abs() / deviation, high=8)
    # The mean of a normal beyond a point, within 0.3%, gives its tail too.
    curve = 2 * math.pi + (8 - 2 * math.pi) * distance / (distance + 1.6)
    beyond = 2 / (distance + (distance * distance + curve).sqrt())
    chance = (-0.5 * distance * distance).exp() / (math.sqrt(2 * math.pi) * (distance + beyond))
    return Delay(chance, deviation * beyond / throughput)
