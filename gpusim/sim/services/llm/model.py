"""One step of a fleet of LLM engines, as a fluid of requests. Here times are in seconds.

The state describes the mean replica. It spends part of the step on prompts, and the rest on decode iterations, whose
length grows with the batch. `spread` says how far the replicas differ from it.

The queue is float64, so that no request is lost to rounding. A replica's batch is small, and float32 halves its cost.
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
from gpusim.sim.services.llm.batch import NEGLIGIBLE, Admission, Running, admit, batch_of, cached, decode, times, total
from gpusim.sim.services.llm.costs import Gauges, Limits, Replica, Timings
from gpusim.sim.services.llm.latency import Load, OutputClass, latency_of
from gpusim.sim.services.llm.losses import Clients, Cut, cut_short, drain, expire
from gpusim.sim.services.llm.spread import Clumps, Crowd, Spread, sampled
from gpusim.sim.supply import Fleet
from gpusim.sim.tensors import clamp, full_like
from gpusim.workloads.demand import Arrivals, EpisodeStart
from gpusim.workloads.tokens import Outputs, TokenSums

UNSEEN = 0.01  # Fewer waiting requests than this read as none.
Sums = tuple[TokenSums, dict[str, Outputs]]  # These are the tokens of some requests, and those of their long outputs.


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


class Pool(NamedTuple):
    """The queue and a step's arrivals, which are admitted in proportion."""

    requests: Tensor
    arrived: Tensor  # tries that came in the step
    sums: Sums
    mean: TokenSums
    cut: Cut


class Intake(NamedTuple):
    """What becomes of the pool in a step."""

    admitted: Tensor
    queued: Tensor
    ahead: Tensor  # the backlog that the step's arrivals wait behind
    clearing: Tensor  # how much of it the replicas that hold it can clear in the step
    cancelled: Value  # admitted tries that time out
    dropped: Value
    queues: Queues | None
    clients: Clients | None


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
        average, params = (params.service.mean, _queued(params.service.long)), _single(params)
        replica, step_s = self.replica(params), self.step_s / params.slowdown  # A slower engine has a slower clock.
        usual, ready = params.service, fleet.ready.float()
        state = state._replace(running=_single(state.running), token_speed=state.token_speed.float())
        state, departed = self._after_departures(params, state, fleet, was_ready.float())
        replicas = clamp(ready, low=1)
        shared = 1 / replicas
        running = times(state.running, shared)  # New replicas take their share at once.
        pool = self._pool(params, average, state, arrivals, step_s)
        mean, each = pool.mean, pool.cut.each
        likely = torch.minimum(
            pool.requests.float() * shared, running["short"].requests + pool.arrived.float() * shared
        )
        admission = admit(replica, running, batch_of(running, each, likely, 0.0), mean, step_s, params.capacity)
        intake = self._take_in(params, state, pool, admission, fleet.ready.double(), step_s)
        admitted, queued = intake.admitted.float(), intake.queued

        joining, per_second = admitted * shared, admitted * (1 / step_s)
        rate = per_second * shared
        in_prefill, life_s = rate * admission.prefill_s, mean.decoded / state.token_speed
        clumps, unseen = usual.clumps, step_s / (step_s + 2 * life_s)
        if arrivals.dispersion is not None:
            prompt_s = admission.prefill_s + 1 / state.token_speed
            clumps = Clumps.of_drawn(arrivals.dispersion.float(), per_second, prompt_s, life_s, unseen)
        crowd = Crowd(usual.spread, clumps, shared, unseen)
        room, batch = (
            clamp(1 - running["short"].requests / admission.places, low=0),
            batch_of(running, each, joining, joining),
        )
        joined = {name: own.plus(each[name].times(joining)) for name, own in running.items()}
        decoding = decode(replica, joined, batch, step_s * (1 - in_prefill), crowd.unevenness() * room)
        left, finished = times(decoding.left, replicas), decoding.finished.times(replicas)
        load = Load(mean, rate, queued.float() * shared, room, admission, batch, decoding)
        latency = latency_of(replica, crowd, load, usual.sizes, state.token_speed, step_s)

        (chance, place_s), in_batches = latency.for_place, total(left).requests
        for_place_s, for_backlog_s = (
            chance * place_s,
            (state.queued + queued).float() / (2 * admission.throughput * replicas),
        )
        own_s, chunks, own_variance = replica.own_prompt(mean)
        first_token_s = latency.before_prompt_s + for_place_s + own_s + chunks * latency.decode_s
        variance = latency.variance + for_place_s * (2 * place_s - for_place_s) + own_variance
        tpot_s, tpot_variance = latency.tpot(mean.inverse_decoded)
        usage = sum(map(cached, decoding.left.values()), in_prefill * mean.prompt) * (1 / self.limits.kv_cache_tokens)
        for_places, busy = for_place_s * per_second, in_batches + in_prefill * ready
        shown = for_places = torch.where(for_places > UNSEEN, for_places, 0.0)
        if arrivals.noise is not None:  # One moment differs from the step's mean.
            noise = arrivals.noise.float()
            varies = clamp(unseen + clumps.in_life, low=0) * room * latency.tpot_s / replica.timings.iteration_s
            shown = sampled(for_places, for_places * (1 + 2 * place_s * admission.throughput), noise)
            usage = sampled(usage, usage.square() * (varies + usual.sizes * room) / (busy + NEGLIGIBLE), noise)
            busy = sampled(busy, busy * varies, noise)
        gauges = Gauges(
            kv_usage=clamp(usage, high=1),
            prompt_tokens_per_s=admitted * mean.prompt * (1 / self.step_s),
            output_tokens_per_s=(finished.tokens_left + admitted) * (1 / self.step_s),
            completions_per_s=finished.requests * (1 / self.step_s),
            ttft_s=(for_backlog_s + first_token_s) * params.slowdown,
            ttft_deviation_s=variance.sqrt() * params.slowdown,
            tpot_s=tpot_s * params.slowdown,
            tpot_deviation_s=tpot_variance.sqrt() * params.slowdown,
        )
        sums, long = map_tensors((queued / clamp(pool.requests, low=NEGLIGIBLE)).mul, pool.sums)
        after = LlmState(queued, sums, long, left, 1 / latency.tpot_s, queued + shown, busy, gauges, *intake[-2:])

        kept, decoding_s = admitted - intake.cancelled, replica.decoding_work_s(*finished[1:])
        if self.retries is not None:  # Only the work for requests that finish counts as done.
            decoding_s = (
                decoding_s * pool.cut.useful * (kept + NEGLIGIBLE) / (admitted * (1 - pool.cut.dropped) + NEGLIGIBLE)
            )
        work_s = kept * replica.prefill_s(mean) + decoding_s
        dropped, delayed = departed.dropped + intake.dropped, clamp(chance + in_prefill, high=1)
        until_scheduled_s = for_place_s + (latency.before_prompt_s - replica.timings.ttft_overhead_s) / (
            1 + 2 * in_prefill
        )
        ended = clamp(finished.requests + departed.finished - intake.cancelled, low=0)
        served = Served(
            jobs=intake.admitted - intake.cancelled + departed.served,
            waiting=queued + in_batches + first_token_s * per_second + dropped * self.drop_wait,
            done=intake.clearing,
            backlog=intake.ahead,
            capacity=intake.clearing,
            draining=departed.billed_s * (1 / step_s),
            dropped=dropped if self.drop_wait else None,
            delay=Delay(delayed, (until_scheduled_s + NEGLIGIBLE) / ((delayed + NEGLIGIBLE) * step_s)),
            work=(work_s + departed.work_s) * (self.slots / self.step_s),
            queued=queued + for_places,
        )
        after, served = map_tensors(Tensor.double, (after, served))
        return after, served._replace(latency=_single((latency, ended)))

    def _pool(self, params: Params, average: Sums, state: LlmState, arrivals: Arrivals, step_s: Tensor) -> Pool:
        usual, count, work = params.service, arrivals.jobs.double(), arrivals.work
        arrived = tree_map(count.mul, average) if work is None else (work.sums, _queued(work.long))
        if state.clients is not None:
            again = state.clients.retrying
            count, arrived = count + again, map_tensors(lambda own, prior: own + again * prior, arrived, average)
        requests, sums = state.queued + count, map_tensors(torch.add, (state.queued_tokens, state.queued_long), arrived)
        per_request = 1 / (requests + NEGLIGIBLE)
        mean, long = map_tensors(lambda own, prior: (own + NEGLIGIBLE * prior) * per_request, sums, average)
        each = {"short": Outputs(1.0, mean.decoded, mean.context).plus(total(long).times(-1))}
        each |= dict(zip(usual.long, long.values(), strict=True))
        mean, each = _single((mean, each))
        if self.retries is None:
            return Pool(requests, count, sums, mean, Cut(each, 0.0, 1.0))
        in_time = clamp(params.timeout * step_s - self.replica(params).prefill_s(mean), low=0) * state.token_speed
        return Pool(requests, count, sums, mean, cut_short(each, in_time, self.retries))

    def _take_in(
        self, params: Params, state: LlmState, pool: Pool, admission: Admission, ready: Tensor, step_s: Tensor
    ) -> Intake:
        capacity, queues, holders = admission.capacity, state.queues, ready
        if queues is None:
            ahead = queued = clamp(pool.requests - capacity * ready, low=0)
        else:  # A replica that holds a backlog is full, though new ones lower the mean batch.
            is_uneven = (state.queued > 0) & (queues.holders > 0) & (queues.holders < ready - 0.5)
            capacity = torch.where(is_uneven, torch.minimum(capacity, admission.throughput * step_s), capacity)
            queued, queues, ahead = route(params.service.picks, queues, state.queued, pool.arrived, ready, capacity)
            queued, holders = torch.minimum(queued, pool.requests), queues.holders
            ahead = ahead * clamp(holders, low=1)
        admitted, clearing = pool.requests - queued, capacity * holders
        if state.clients is None or self.retries is None:
            return Intake(admitted, queued, ahead, clearing, 0.0, 0.0, queues, None)
        sent = state.clients.sent + (pool.arrived - state.clients.sent) * clamp(2 / (params.timeout + 1), high=1)
        patience = clamp(params.timeout - pool.mean.decoded / (state.token_speed * step_s), low=0)
        longest = sent * patience * clamp(holders, low=1) / clamp(ready, low=1)
        late, wasted, again = expire(
            queued, longest, admitted, admission.throughput * admission.prefill_s, self.retries
        )
        cancelled, ahead = wasted + (admitted - wasted) * pool.cut.dropped, ahead * (1 - late / (queued + NEGLIGIBLE))
        dropped = late + cancelled - again
        return Intake(admitted, queued - late, ahead, clearing + late, cancelled, dropped, queues, Clients(sent, again))

    def _after_departures(
        self, params: Params, state: LlmState, fleet: Fleet, had: Tensor
    ) -> tuple[LlmState, Departed]:
        """Take out the replicas that are lost, fail or are released at the start of a step, of the `had` ready ones."""
        replica, grace_s = self.replica(params), params.grace * self.step_s / params.slowdown
        cut_off = dropped = for_queues_s = in_time = torch.zeros_like(had)
        if fleet.lost is not None:
            lost = torch.minimum(fleet.lost.float(), had)
            state, cut_off = _after_loss(params.service, state, lost / clamp(had, low=1))
            had = had - lost
            if state.queues is not None:
                state = state._replace(queues=state.queues._replace(holders=torch.minimum(state.queues.holders, had)))
        if fleet.failed is not None:
            share = torch.minimum(fleet.failed.float(), had) / clamp(had, low=1)
            dropped, had = total(state.running).requests * share, had - torch.minimum(fleet.failed.float(), had)
            state, cut_off = state._replace(running=times(state.running, 1 - share)), cut_off + dropped
            if state.queues is not None:
                queues = state.queues._replace(holders=state.queues.holders * (1 - share))
                dropped, state = dropped + state.queued * share, _less_queued(state, share)._replace(queues=queues)

        # A released replica first works through its queue with a full batch, and then through that batch.
        released, on_each = clamp(had - fleet.ready.float(), low=0), times(state.running, 1 / clamp(had, low=1))
        if state.queues is not None:
            share = released_share(state.queues, fleet.ready.double()) * (released > 0)
            needed_s = (share * replica.work_s(state.queued_tokens)).float()
            for_queues_s = torch.minimum(needed_s, released * grace_s)
            leaving, state = share * state.queued, _less_queued(state, share)
            late = leaving * ((needed_s - for_queues_s) / (needed_s + NEGLIGIBLE))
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


def _single(tree: Any) -> Any:
    return map_tensors(Tensor.float, tree)


def _less_queued(state: LlmState, share: Tensor) -> LlmState:
    return LlmState._make((*map_tensors((1 - share).mul, state[:3]), *state[3:]))


def _queued(long: dict[str, Outputs]) -> dict[str, Outputs]:
    """Prefix the names of the queued classes, since a saved state names each tensor once."""
    return {f"queued_{name}": own for name, own in long.items()}
