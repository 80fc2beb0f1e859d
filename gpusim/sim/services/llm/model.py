"""One step of a fleet of LLM engines, as a fluid of requests. Here times are in seconds.

The state describes the mean replica. It spends part of the step on prompts, and the rest on decode iterations, whose
length grows with the batch. `spread` says how far the replicas differ from it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from gpusim.runtime.trees import map_tensors
from gpusim.sim.delays import Delay
from gpusim.sim.params import Params, Value
from gpusim.sim.routing import Picks, Queues, released_share, route
from gpusim.sim.service import Served, Service
from gpusim.sim.services.llm.batch import NEGLIGIBLE, Running, admit, batch_of, cached, decode, times, total
from gpusim.sim.services.llm.costs import Gauges, Limits, Replica, Timings
from gpusim.sim.services.llm.latency import Latency, OutputClass
from gpusim.sim.services.llm.losses import Clients, cut_short, drain, expire
from gpusim.sim.services.llm.spread import K, Clumps, Crowd, Spread, sampled
from gpusim.sim.supply import Fleet
from gpusim.sim.tensors import clamp, full_like
from gpusim.workloads.demand import Arrivals, EpisodeStart
from gpusim.workloads.tokens import Outputs, TokenSums

UNSEEN = 0.01  # Fewer waiting requests than this read as none.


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
    queues: Queues | None  # It is None where the backlog waits at the router.
    clients: Clients | None  # It is None where clients never give up.


class Departed(NamedTuple):
    """What the replicas that left in a step did with their requests. Each is a sum over them."""

    served: Value  # requests that they admitted, less admitted ones that are dropped or start again
    finished: Tensor
    dropped: Tensor
    work_s: Tensor  # the work that they did, less the work that is lost
    billed_s: Tensor


class LlmParams(NamedTuple):
    """The fields of a `Replica` besides its limits, and what else describes the requests and the router."""

    timings: Timings
    mean: TokenSums
    skew: Any
    long: dict[str, Outputs]  # the long outputs that the mean request brings
    sizes: Any  # the squared CV of a running request's cached tokens
    outputs: tuple[OutputClass, ...]
    clumps: Clumps  # Those of a log are measured once, and drawn arrivals bring their own.
    spread: Spread
    picks: Picks


@dataclass(frozen=True)
class Llm(Service):
    """A replica's `slots` are the average requests that fill it, and `job_work` is how long one then takes."""

    limits: Limits
    step_s: float
    is_routed: bool  # Each replica has a queue of its own.
    drop_wait: float  # A dropped request counts as having waited this many steps. It is 0 if none can be dropped.
    retries: int | None  # It is None where clients never give up.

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
        queues, clients = Queues.even(gpus) if self.is_routed else None, None
        if self.retries is not None:
            clients = Clients(full_like(gpus, self.initial_load(params, start)[1]), full_like(gpus, 0.0))
        speed = 1 / gauges.tpot_s
        return LlmState(queued, tokens, _queued(long), running, speed, waiting, batch * ready, gauges, queues, clients)

    def serve(
        self, params: Params, state: LlmState, fleet: Fleet, was_ready: Tensor, arrivals: Arrivals
    ) -> tuple[LlmState, Served]:
        replica, step_s = self.replica(params), self.step_s / params.slowdown  # A slower engine has a slower clock.
        usual, ready = params.service, fleet.ready.double()
        state, departed = self._after_departures(params, state, fleet, was_ready.double())
        replicas, queues, clients = clamp(ready, low=1), state.queues, state.clients
        running = times(state.running, 1 / replicas)  # New replicas take their share at once.

        # The queue and the arrivals form one pool, which is admitted in proportion.
        count, average = arrivals.jobs.double(), (replica.mean, _queued(usual.long))
        work = arrivals.work
        arrived = tree_map(count.mul, average) if work is None else (work.sums, _queued(work.long))
        if clients is not None:
            arrived = map_tensors(lambda own, prior: own + clients.retrying * prior, arrived, average)
            count = count + clients.retrying
        pool, pooled = state.queued + count, map_tensors(torch.add, (state.queued_tokens, state.queued_long), arrived)
        per_request = 1 / (pool + NEGLIGIBLE)
        mean, long = map_tensors(lambda own, prior: (own + NEGLIGIBLE * prior) * per_request, pooled, average)
        each = {"short": Outputs(1.0, mean.decoded, mean.context).plus(total(long).times(-1))}
        each |= dict(zip(usual.long, long.values(), strict=True))
        if self.retries is not None:
            in_time = clamp(params.timeout * step_s - replica.prefill_s(mean), low=0) * state.token_speed
            each, too_long = cut_short(each, in_time, self.retries)

        likely = torch.minimum(pool / replicas, running["short"].requests + count / replicas)
        admission = admit(replica, running, batch_of(running, each, likely, 0.0), mean, step_s, params.capacity)
        capacity, when_full = admission.capacity, admission.throughput * step_s
        if queues is None:
            ahead = queued = pool - torch.minimum(pool, capacity * ready)
            holders = ready
        else:  # A replica that holds a backlog is full, though new ones lower the mean batch.
            is_uneven = (state.queued > 0) & (queues.holders > 0) & (queues.holders < ready - 0.5)
            capacity = torch.where(is_uneven, torch.minimum(capacity, when_full), capacity)
            queued, queues, ahead = route(usual.picks, queues, state.queued, count, ready, capacity)
            queued, holders, ahead = torch.minimum(queued, pool), queues.holders, ahead * clamp(queues.holders, low=1)
        admitted, clearing = pool - queued, capacity * holders
        rate, dropped, failing = admitted / (replicas * step_s), departed.dropped, 0.0
        in_prefill, life_s = rate * admission.prefill_s, mean.decoded / state.token_speed
        if clients is not None and self.retries is not None:
            sent = clients.sent + (count - clients.sent) * clamp(2 / (params.timeout + 1), high=1)
            patience = clamp(params.timeout - life_s / step_s, low=0) * clamp(holders, low=1) / replicas
            share = admission.throughput * admission.prefill_s
            late, wasted, clients = expire(Clients(sent, count), self.retries, queued, patience, admitted, share)
            failing = wasted + (admitted - wasted) * too_long
            ahead, queued, clearing = ahead * (1 - late / (queued + NEGLIGIBLE)), queued - late, clearing + late
            dropped = dropped + late + failing - clients.retrying

        clumps, unseen = usual.clumps, step_s / (step_s + 2 * life_s)
        if arrivals.dispersion is not None:
            prompt_s = admission.prefill_s + 1 / state.token_speed
            clumps = Clumps.of_drawn(arrivals.dispersion, admitted / step_s, prompt_s, life_s, unseen)
        crowd = Crowd(usual.spread, clumps, 1 / replicas)
        unevenness, room = crowd.unevenness(), clamp(1 - running["short"].requests / admission.places, low=0)
        batch = batch_of(running, each, rate * step_s, rate * step_s)
        joined = {name: own.plus(each[name].times(rate * step_s)) for name, own in running.items()}
        decoding = decode(replica, joined, batch, step_s * (1 - in_prefill), unevenness * room)
        in_batch, finished = total(decoding.left).requests, decoding.finished.times(replicas)

        # A request feels only the others in its batch, and its own prompt does not hold up its tokens.
        size = decoding.short + batch.long_requests + NEGLIGIBLE
        when_all_full = clamp(size - 1, low=0)
        others = when_all_full + (crowd.others(size) - when_all_full) * room
        meets, per_request_s = others / size, replica.per_decoding_s(batch.context)
        iteration_s = replica.timings.iteration_s + per_request_s + decoding.added_s * meets
        stalled = in_prefill * clamp(meets, high=1)
        now = (1 - stalled) / iteration_s
        lives = 2 * step_s * torch.maximum(now, state.token_speed) / batch.tokens_left
        speed = state.token_speed + (now - state.token_speed) * clamp(lives, high=1)
        gain = 1 / (now * replica.timings.iteration_s)

        # Beyond the backlog, a request waits for a place when chance fills its batch, and for others' prompts.
        by_cache = (admission.places * batch.context / self.limits.kv_cache_tokens).square()
        sizes = usual.sizes * K["sizes"] * by_cache
        short = decoding.left["short"].requests + in_prefill + K["gap"] * by_cache * clamp(others, high=1)
        chance, for_place = crowd.for_place(short, admission.places, gain, sizes, unseen, when_full, queued / replicas)
        place_s, companions = for_place * step_s, clamp(crowd.companions(clumps.in_prompt), low=0) * room * K["clump"]
        in_turn = crowd.meets_prompts(rate * replica.weighted_prefill_s(mean), meets)
        for_prompts_s, variance = replica.behind_prompts(
            in_prefill, iteration_s, others, mean, crowd.own(usual.spread.batch), in_turn, companions
        )
        # Prompts that arrive during a request's own are computed between its first tokens.
        later = clamp(crowd.companions(clumps.in_life), low=0) * room * K["after"]
        stall_s = (in_prefill * in_turn + later) * admission.prefill_s / (1 - stalled * room)
        by_context = (replica.timings.context_token_s * batch.context).square() * usual.sizes
        batch_variance = gain * (unevenness * room * per_request_s.square() + by_context)
        prompt_variance = clamp(mean.prompt_squared - mean.prompt.square(), low=0)
        busy_period = 1 / (1 - stalled * room * K["busy"]).square()
        dispersion = clamp(2 * unevenness - 1, low=0) * room
        latency = Latency(
            before_prompt_s=replica.timings.ttft_overhead_s + for_prompts_s,
            variance=variance,
            for_place=Delay(chance, place_s),
            decode_s=iteration_s,
            finished=clamp(finished.requests + departed.finished - failing, low=0),
            tpot_s=1 / speed,
            tpot_variance=K["batch"] * others * batch_variance * busy_period
            + replica.timings.context_token_s**2 * prompt_variance,
            stall_s=stall_s,
            stall_spread=K['spread'] * stall_s * (stall_s + replica.weighted_prefill_s(mean)),
            stall_variance=replica.stall_variance(rate * clamp(meets, high=1), 1 / speed, mean, dispersion)
            * busy_period * K["stall"],
        )

        own_s, own_variance = replica.own_prompt(mean, iteration_s)
        for_place_s, in_cache = chance * place_s, sum(map(cached, decoding.left.values()), in_prefill * mean.prompt)
        first_token_s = latency.before_prompt_s + for_place_s + own_s
        for_backlog_s = (state.queued + queued) / (2 * admission.throughput * replicas)
        gauges = Gauges(
            kv_usage=clamp(in_cache / self.limits.kv_cache_tokens, high=1),
            prompt_tokens_per_s=admitted * mean.prompt / self.step_s,
            output_tokens_per_s=(finished.tokens_left + admitted) / self.step_s,
            completions_per_s=finished.requests / self.step_s,
            ttft_s=(for_backlog_s + first_token_s) * params.slowdown,
            ttft_deviation_s=(variance + own_variance + for_place_s * (2 * place_s - for_place_s)).sqrt()
            * params.slowdown,
            tpot_s=(latency.tpot_s + stall_s * mean.inverse_decoded) * params.slowdown,
            tpot_deviation_s=(latency.tpot_variance + latency.stall_variance * mean.inverse_decoded).sqrt()
            * params.slowdown,
        )
        still_queued, still_long = map_tensors((queued / clamp(pool, low=NEGLIGIBLE)).mul, pooled)
        for_places, busy = for_place_s * admitted / step_s, in_batch * replicas + in_prefill * ready
        for_places = torch.where(for_places > UNSEEN, for_places, 0.0)
        waiting, in_queue = queued + for_places, queued + for_places
        if arrivals.noise is not None:  # One moment differs from the step's mean.
            of_fleet = clamp(unseen + clumps.in_life, low=0) * gain * room
            waiting = queued + sampled(for_places, for_places * (1 + 2 * for_place * when_full), arrivals.noise)
            usage = gauges.kv_usage
            usage = sampled(usage, usage.square() * (of_fleet + usual.sizes * room) / (busy + NEGLIGIBLE), arrivals.noise)
            busy, gauges = sampled(busy, busy * of_fleet, arrivals.noise), gauges._replace(kv_usage=clamp(usage, high=1))

        work_s = admitted * replica.prefill_s(mean) + replica.decoding_work_s(*finished[1:])
        if clients is not None:
            work_s = work_s * (1 - failing / (admitted + NEGLIGIBLE))
        held = queued + in_batch * replicas + first_token_s * admitted / step_s
        delayed = clamp(chance + in_prefill, high=1)
        until_scheduled_s = for_place_s + for_prompts_s / (1 + 2 * in_prefill)
        left = times(decoding.left, replicas)
        return LlmState(queued, still_queued, still_long, left, speed, waiting, busy, gauges, queues, clients), Served(
            jobs=admitted - failing + departed.served,
            waiting=held + dropped * self.drop_wait if self.drop_wait else held,
            done=clearing,
            backlog=ahead,
            capacity=clearing,
            draining=departed.billed_s / step_s,
            dropped=dropped if self.drop_wait else None,
            delay=Delay(delayed, (until_scheduled_s + NEGLIGIBLE) / ((delayed + NEGLIGIBLE) * step_s)),
            work=(work_s + departed.work_s) * (self.slots / self.step_s),
            latency=map_tensors(Tensor.float, latency),
            queued=in_queue,
        )

    def _after_departures(
        self, params: Params, state: LlmState, fleet: Fleet, had: Tensor
    ) -> tuple[LlmState, Departed]:
        """Take out the replicas that are lost, fail or are released at the start of a step, of the `had` ready ones."""
        replica, grace_s = self.replica(params), params.grace * self.step_s / params.slowdown
        cut_off = dropped = for_queues_s = in_time = torch.zeros_like(had)
        if fleet.lost is not None:
            lost = torch.minimum(fleet.lost, had)
            state, cut_off = _after_loss(params.service, state, lost / clamp(had, low=1))
            had = had - lost
            if state.queues is not None:
                state = state._replace(queues=state.queues._replace(holders=torch.minimum(state.queues.holders, had)))
        if fleet.failed is not None:
            share = torch.minimum(fleet.failed, had) / clamp(had, low=1)
            dropped, had = total(state.running).requests * share, had - torch.minimum(fleet.failed, had)
            state, cut_off = state._replace(running=times(state.running, 1 - share)), cut_off + dropped
            if state.queues is not None:
                queues = state.queues._replace(holders=state.queues.holders * (1 - share))
                dropped, state = dropped + state.queued * share, _less_queued(state, share)._replace(queues=queues)

        # A released replica first works through its queue with a full batch, and then through that batch.
        released, on_each = clamp(had - fleet.ready, low=0), times(state.running, 1 / clamp(had, low=1))
        if state.queues is not None:
            share = released_share(state.queues, fleet.ready.double()) * (released > 0)
            needed_s = share * replica.work_s(state.queued_tokens)
            for_queues_s = torch.minimum(needed_s, released * grace_s)
            leaving, state = share * state.queued, _less_queued(state, share)
            late = leaving * (needed_s - for_queues_s) / (needed_s + NEGLIGIBLE)
            dropped, in_time = dropped + late, leaving - late
            grace_s = clamp(grace_s - for_queues_s / (released + NEGLIGIBLE), low=0)
        finished, killed, billed_s = drain(replica, on_each, grace_s if self.drop_wait else None)
        cut_off = cut_off + released * killed
        return state._replace(running=times(on_each, clamp(had, low=1) - released)), Departed(
            served=in_time - cut_off,
            finished=in_time + released * finished.requests,
            dropped=dropped + released * killed,
            work_s=for_queues_s
            + released * replica.decoding_work_s(*finished[1:])
            - cut_off * replica.prefill_s(replica.mean),
            billed_s=for_queues_s + released * billed_s,
        )

    def measure(self, params: Params, state: LlmState, fleet: Fleet) -> dict[str, Tensor]:
        queued = state.queued if state.clients is None else state.queued + state.clients.retrying
        counts = {"queue_size": queued, "waiting_slots": state.waiting_slots, "busy_slots": state.busy_slots}
        return counts | {"ready_gpus": fleet.ready} | dict(zip(Gauges._fields, state.gauges, strict=True))

    def with_capacity_loss(self, params: Params[float], share: float) -> Params[float]:
        """Take away speed and not slots, since near saturation an error in the profile matters most."""
        return params._replace(slowdown=1 / (1 - share))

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


def _less_queued(state: LlmState, share: Tensor) -> LlmState:
    return LlmState(*map_tensors((1 - share).mul, state[:3]), *state[3:])


def _queued(long: dict[str, Outputs]) -> dict[str, Outputs]:
    """Prefix the names of the queued classes, since a saved state names each tensor once."""
    return {f"queued_{name}": own for name, own in long.items()}
