"""One step of a fleet of LLM engines, as a fluid of requests. Here times are in seconds.

Ready replicas share the requests evenly. Each spends part of the step on prompts, and the rest on decode iterations,
whose length grows with the batch. Running requests end at a constant rate for each token that they generate,
and long outputs are kept apart, with rates of their own.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from gpusim.runtime.trees import map_tensors
from gpusim.sim.delays import Delay
from gpusim.sim.params import Params, Value, clamp, full_like
from gpusim.sim.service import METRICS, Observation, Served, Service
from gpusim.sim.services.llm_costs import Gauges, Replica
from gpusim.sim.supply import Fleet
from gpusim.workloads.demand import Arrivals, EpisodeStart
from gpusim.workloads.tokens import Outputs, TokenSums, TokenWork

NEGLIGIBLE = 1e-6  # requests. Means are taken with this many average requests added, so that none divides by 0
TINY = 1e-12
UNSEEN = 0.01  # fewer waiting requests than this read as none
EVENEST = 0.3  # the variance of a batch over its mean, among many replicas; fitted to the replay
EULER = math.exp(0.5772)  # the nth harmonic number is near log(1 + EULER n)


Running = dict[str, Outputs]  # requests that decode: the `short` ones, and those of each long class


class LlmState(NamedTuple):
    """Each float64 [*B], summed over the fleet."""

    queued: Tensor  # requests that wait for a place in a batch
    queued_tokens: TokenSums
    queued_long: dict[str, Outputs]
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


class _Batch(NamedTuple):
    """One replica's, as its short requests find it."""

    requests: Tensor  # short ones
    tokens_left: Tensor  # of each
    context: Tensor  # of each token
    long_requests: Tensor
    long_cached: Tensor  # tokens


class _Admission(NamedTuple):
    """Of one replica."""

    places: Tensor  # for short requests
    capacity: Tensor  # requests that it can admit in this step
    prefill_s: Tensor  # for each, with what evictions will make it compute again
    throughput: Tensor  # requests a second, if it stayed full


class _Decoding(NamedTuple):
    """Of one replica."""

    left: Running  # at the end of the step
    finished: Outputs
    iteration_s: Tensor  # with no prompt, for a request that is in it
    speed: Tensor  # tokens a second for that request


class Llm(Service):
    """A replica's `slots` are the average requests that fill it, and `job_work` is how long one then takes."""

    differentiable = scales_capacity = True
    metrics = (*METRICS, *Gauges._fields)
    state_bytes = 1536

    def __init__(self, replica: Replica, usual: TokenWork, step_s: float) -> None:
        self.profile, self.replica, self.usual, self.step_s = replica.profile, replica, usual, step_s
        self.slots, self.waiting_work = replica.slots, replica.work_s(replica.mean) / step_s
        self.job_work = self.slots * self.waiting_work
        self.lightest_target = min(0.02, self.share_of_slots(0.1) / 2)

    def opening(self, params: Params, start: EpisodeStart) -> tuple[Value, Value]:
        assert start.level is not None
        arrivals = params.arrival_rate * start.level
        return arrivals * self.waiting_work, arrivals.round()

    def init(self, load: Value, gpus: Tensor, start: EpisodeStart) -> LlmState:
        """The engines open empty, but their first measurements are those of the opening load."""
        ready = gpus.double()
        batch = self.replica.steady_batch(ready.clamp_max(load) / ready.clamp_min(1))
        gauges = self.replica.steady_gauges(batch, 0.0).of_fleet(ready)
        like = (self.usual.sums, self.usual.long, {"short": Outputs(0, 0, 0), **self.usual.long})
        tokens, long, running = tree_map(lambda _: full_like(gpus, 0.0), like)
        queued, waiting = full_like(gpus, 0.0), full_like(gpus, 0.0)
        return LlmState(queued, tokens, _queued(long), running, 1 / gauges.tpot_s, waiting, batch * ready, gauges)

    def serve(
        self, params: Params, state: LlmState, fleet: Fleet, was_ready: Tensor, arrivals: Arrivals
    ) -> tuple[LlmState, Served]:
        replica, step_s = self.replica, self.step_s / params.slowdown  # a slower engine runs on a slower clock
        repeated: Value = 0.0
        if fleet.lost is not None:
            lost = torch.minimum(fleet.lost, was_ready).double()
            (state, repeated), was_ready = self._after_loss(state, lost / clamp(was_ready, low=1)), was_ready - lost
        ready, count, had = fleet.ready.double(), arrivals.jobs.double(), clamp(was_ready.double(), low=1)
        replicas, released = clamp(ready, low=1), clamp(was_ready.double() - ready, low=0)

        # Released replicas take their running requests with them, and new ones take a share of the rest.
        on_each = _times(state.running, 1 / had)
        running, drained = _times(on_each, (had - released) / replicas), _total(on_each).times(released)

        # The queue and the arrivals form one pool, which is admitted in proportion.
        usual = (self.usual.sums, _queued(self.usual.long))
        arrived = (
            tree_map(count.mul, usual) if arrivals.work is None else (arrivals.work.sums, _queued(arrivals.work.long))
        )
        pool, pooled = state.queued + count, map_tensors(torch.add, (state.queued_tokens, state.queued_long), arrived)
        per_request = 1 / (pool + NEGLIGIBLE)
        mean, long = map_tensors(lambda own, prior: (own + NEGLIGIBLE * prior) * per_request, pooled, usual)
        each = {"short": Outputs(1.0, mean.decoded, mean.context).plus(_total(long).times(-1))}
        each |= dict(zip(self.usual.long, long.values(), strict=True))
        likely = torch.minimum(pool / replicas, running["short"].requests + count / replicas)
        admission = self._admission(running, _batch(running, each, likely, 0.0), mean, step_s, params.capacity)
        admitted = torch.minimum(pool, admission.capacity * ready)
        queued, rate = pool - admitted, admitted / (replicas * step_s)
        in_prefill = rate * admission.prefill_s

        # On one replica a request adds itself to the mean batch. A router evens out the batches of many.
        unevenness = EVENEST + (1 - EVENEST) / replicas
        with_room = unevenness * clamp(1 - running["short"].requests / admission.places, low=0)
        batch = _batch(running, each, rate * step_s, rate * step_s)
        joined = {name: own.plus(each[name].times(rate * step_s)) for name, own in running.items()}
        decoding = self._decode(joined, batch, step_s * (1 - in_prefill), in_prefill, with_room)
        in_batch, finished = _total(decoding.left).requests, decoding.finished.times(replicas)
        lives = 2 * step_s * torch.maximum(decoding.speed, state.token_speed) / batch.tokens_left
        speed = state.token_speed + (decoding.speed - state.token_speed) * clamp(lives, high=1)

        # Waits beyond the backlog: for a place, when chance fills the batches; and for other requests' prompts.
        throughput, short = admission.throughput * replicas, decoding.left["short"].requests * replicas
        for_place = _beyond_places(short + queued - admission.places * ready, short / 2, throughput)
        for_place_s = for_place.chance * for_place.mean
        for_prompts_s, variance = replica.behind_prompts(in_prefill, decoding.iteration_s, in_batch, mean, unevenness)
        # Prompts that arrive during a request's own are computed between its first tokens.
        caught_up_s = in_prefill * unevenness * admission.prefill_s
        latency = Latency(
            before_prompt_s=self.profile.ttft_overhead_s + for_prompts_s + for_place_s,
            variance=variance + for_place_s * (2 * for_place.mean - for_place_s),
            decode_s=decoding.iteration_s,
            finished=finished.requests + drained.requests,
            tpot_s=1 / speed + caught_up_s * mean.inverse_decoded,
            tpot_variance=replica.tpot_variance(rate, 1 / speed, mean),
        )
        own_s, own_variance = replica.own_prompt(mean, decoding.iteration_s)
        cached = sum(map(_cached, decoding.left.values()), in_prefill * mean.prompt)
        gauges = Gauges(
            kv_usage=clamp(cached / self.profile.kv_cache_tokens, high=1),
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
        left, busy = _times(decoding.left, replicas), in_batch * replicas + in_prefill * ready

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
            draining=released * self._drain_s(on_each) / step_s,
            delay=Delay(chance, (until_scheduled_s + NEGLIGIBLE) / ((chance + NEGLIGIBLE) * step_s)),
            work=(work_s - repeated * replica.prefill_s(replica.mean)) * (self.slots / self.step_s),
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
        """At least one request, since a gauge shows nothing finer."""
        return max(1.0, float(self.replica.steady_batch(utilisation))) / self.slots

    def steady_gauges(self, requests: float) -> dict[str, Tensor]:
        batch = min(requests, self.slots)
        return self.replica.steady_gauges(torch.tensor(batch, dtype=torch.float64), requests - batch)._asdict()

    def _after_loss(self, state: LlmState, share: Tensor) -> tuple[LlmState, Tensor]:
        """This share of the running requests queues again, with average prompts -> the state, and their number."""
        lost, mean = _times(state.running, share), self.replica.mean
        count, decoded, context = _total(lost)
        sums = TokenSums(
            count * mean.prompt, count * mean.prompt_squared, decoded, context, count * mean.inverse_decoded
        )
        again = (sums, _queued({name: lost[name] for name in self.usual.long}))
        tokens, long = map_tensors(torch.add, (state.queued_tokens, state.queued_long), again)
        return LlmState(state.queued + count, tokens, long, _times(state.running, 1 - share), *state[4:]), count

    def _admission(self, running: Running, batch: _Batch, mean: TokenSums, step_s: Value, share: Value) -> _Admission:
        """Into the places that are free or come free in the step, as fast as prompts can be computed.

        How fast they come free depends on what is admitted, so `batch` holds the requests that are likely to be.
        """
        profile, before = self.profile, running["short"].requests
        gap = mean.prompt_squared / (2 * mean.prompt)  # what the next prompt leaves of the cache, on average
        fit = clamp((profile.kv_cache_tokens - batch.long_cached - gap) / batch.context, low=1)
        places = torch.minimum(fit, clamp(self.replica.most_sequences * share - batch.long_requests, low=1))
        fixed_s, per_request_s = self._fixed_s(batch), self.replica.per_decoding_s(batch.context)
        evicting = clamp(10 * (before / fit - 0.9), 0, 1) * (-places / batch.tokens_left).exp()
        prefill_s = self.replica.prefill_s(mean) + profile.prompt_token_s * batch.tokens_left * evicting
        decoding_s = batch.tokens_left * (fixed_s + per_request_s * places)  # of one request, in a full batch
        per_lifetime = 1 / (decoding_s + places * prefill_s)
        by_places = ((places - before) * decoding_s + places * step_s) * per_lifetime
        chunks = mean.prompt / clamp(profile.max_num_batched_tokens - before - batch.long_requests, low=1)
        by_prompts = step_s / (prefill_s + chunks * (fixed_s + per_request_s * before))
        return _Admission(places, clamp(torch.minimum(by_places, by_prompts), low=0), prefill_s, places * per_lifetime)

    def _decode(
        self, joined: Running, batch: _Batch, time_s: Tensor, in_prefill: Tensor, unevenness: Tensor
    ) -> _Decoding:
        """The short requests left at the end set the speed throughout (implicit Euler), which gives a quadratic."""
        per_request_s, without_s = self.replica.per_decoding_s(batch.context), self._fixed_s(batch)
        fixed_s = without_s + per_request_s * unevenness
        linear = fixed_s + time_s / batch.tokens_left - per_request_s * batch.requests
        root = (linear * linear + 4 * fixed_s * per_request_s * batch.requests).sqrt()
        short = 2 * fixed_s * batch.requests / (linear + root)
        iterations = time_s / (fixed_s + per_request_s * short)
        ended = {
            name: iterations * own.requests / (iterations * own.requests + own.tokens_left + TINY)
            for name, own in joined.items()
        }
        finished = _total({name: own.times(ended[name]) for name, own in joined.items()})
        # No replica outruns a full one. The hindsight bound relies on that.
        possible = clamp(time_s / (self.replica.decoding_work_s(*finished[1:]) + TINY), high=1)
        left = {name: own.times(1 - ended[name] * possible) for name, own in joined.items()}
        left = {name: own.times(own.requests > NEGLIGIBLE) for name, own in left.items()}

        others = torch.maximum(short - 1 + unevenness, short * unevenness)  # in a request's batch
        iteration_s = without_s + per_request_s * (others + 1)
        # Its own prompt does not hold up its tokens.
        stalled = in_prefill * (others + batch.long_requests) / (short + batch.long_requests + NEGLIGIBLE)
        return _Decoding(left, finished.times(possible), iteration_s, (1 - stalled) / iteration_s)

    def _fixed_s(self, batch: _Batch) -> Tensor:
        """An iteration with no short request."""
        profile = self.profile
        of_long_s = profile.decode_request_s * batch.long_requests + profile.context_token_s * batch.long_cached
        return profile.iteration_s + of_long_s

    def _drain_s(self, batch: Running) -> Tensor:
        """Until its last request ends. It shrinks a request at a time, each time when the first of those left ends."""
        profile, (_, tokens, reads) = self.profile, _total(batch)
        each = (
            own.tokens_left * (EULER * own.requests).float().log1p() / (own.requests + TINY) for own in batch.values()
        )
        seconds = functools.reduce(torch.maximum, each) * profile.iteration_s
        seconds = seconds + tokens * profile.decode_request_s + reads * profile.context_token_s
        return torch.maximum(seconds, self.replica.decoding_work_s(tokens, reads))


def _times(running: Running, factor: Tensor) -> Running:
    return {name: own.times(factor) for name, own in running.items()}


def _total(running: Running) -> Outputs:
    return Outputs.plus(*running.values())


def _queued(long: dict[str, Outputs]) -> dict[str, Outputs]:
    """A saved state names each tensor once."""
    return {f"queued_{name}": own for name, own in long.items()}


def _cached(own: Outputs) -> Tensor:
    return own.requests * own.reads_left / (own.tokens_left + TINY)


def _batch(running: Running, each: Running, short: Tensor, long: Value) -> _Batch:
    """With the short ones among `short` more requests, and the long ones among `long`. `each` is one request."""
    own = running["short"].plus(each["short"].times(short + NEGLIGIBLE))
    others = [running[name].plus(each[name].times(long)) for name in running if name != "short"]
    long_requests, long_cached = (
        sum(rest, first) for first, *rest in zip(*((o.requests, _cached(o)) for o in others), strict=True)
    )
    return _Batch(
        own.requests, own.tokens_left / own.requests, own.reads_left / own.tokens_left, long_requests, long_cached
    )


def _beyond_places(excess: Tensor, variance: Tensor, throughput: Tensor) -> Delay:
    """The requests in the fleet, less its places, are normal. This is the wait that chance adds to that of the mean."""
    deviation = (variance + NEGLIGIBLE).sqrt()
    distance = clamp(excess.abs() / deviation, high=8)
    # The mean of a normal beyond a point, within 0.3%, gives its tail too.
    curve = 2 * math.pi + (8 - 2 * math.pi) * distance / (distance + 1.6)
    beyond = 2 / (distance + (distance * distance + curve).sqrt())
    chance = (-0.5 * distance * distance).exp() / (math.sqrt(2 * math.pi) * (distance + beyond))
    return Delay(chance, deviation * beyond / throughput)
