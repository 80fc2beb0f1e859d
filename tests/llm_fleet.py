"""A fleet of LLM engines with lists and one loop over events, to check the compiled engine against."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class Request:
    at: float
    prompt: int
    output: int
    tries: int = 0
    cached: int = 0
    tokens: list = field(default_factory=list)  # when each came
    is_over: bool = False

    @property
    def size(self):
        return self.prompt + len(self.tokens)


class Replica:
    def __init__(self, profile):
        self.profile, self.waiting, self.running, self.batch = profile, [], [], []
        self.next = self.killed_at = np.inf

    @property
    def held(self):
        return self.running + self.waiting

    def has_queue(self):
        room = self.profile.max_num_batched_tokens - sum(max(1, each.size - each.cached) for each in self.held[:-1])
        fits = sum(each.size for each in self.held) <= self.profile.kv_cache_tokens
        return bool(self.waiting) and not (fits and room > 0 and len(self.held) <= self.profile.max_num_seqs)

    def iterate(self, now):
        profile = self.profile
        for request in self.batch:
            if request in self.running and request.cached == request.size:
                request.tokens.append(now)
                request.is_over = len(request.tokens) == request.output
        running = self.running = [each for each in self.running if not each.is_over]
        may_admit = sum(each.size for each in running) <= profile.kv_cache_tokens
        while sum(each.size for each in running) > profile.kv_cache_tokens:
            running[-1].cached = 0
            self.waiting.insert(0, running.pop())
        room, self.batch, took = profile.max_num_batched_tokens, [], profile.iteration_s
        while room:
            if len(self.batch) == len(running):
                if not (may_admit and self.waiting and len(running) < profile.max_num_seqs):
                    break
                if sum(each.size for each in [*running, self.waiting[0]]) > profile.kv_cache_tokens:
                    break
                running.append(self.waiting.pop(0))
            self.batch.append(request := running[len(self.batch)])
            before, after = request.cached, min(request.size, request.cached + room)
            if request.tokens and request.size - before == 1:
                took += profile.decode_request_s + profile.context_token_s * after
            else:
                took += profile.prompt_token_s * (after - before) + profile.prompt_quadratic_s * (after**2 - before**2)
            request.cached, room = after, room - (after - before)
        self.next = now + took if self.held else np.inf


def candidates(routing, ready, turn, rng):
    """The replicas of which the least busy gets the request. The first wins a tie."""
    if routing in ("random", "two_choices"):
        first = ready[int(rng.random() * len(ready))]
        rest = [each for each in ready if each is not first] * (routing == "two_choices")
        return [first, rest[int(rng.random() * len(rest))]] if rest else [first]
    in_turn = ready[turn % len(ready) :] + ready[: turn % len(ready)]
    if routing == "shared":
        return [each for each in in_turn if not each.has_queue()]
    return in_turn[:1] if routing == "round_robin" else in_turn


def simulate(profile, log, changes, routing, rng, grace_s, timeout_s=np.inf, retries=0):
    """Each request's first and last token, or NaN if it is dropped. `changes` are (time, failures, ready replicas)."""
    everyone = [Request(*row) for row in zip(*log, strict=True)]
    events = [(at, 0, index) for index, (at, *_) in enumerate(changes)]
    after = [0] if timeout_s == np.inf else [tries * timeout_s for tries in range(retries + 2)]
    events += [(each.at + time, 1, index) for index, each in enumerate(everyone) for time in after]
    events, router, ready, released, turn = sorted(events, reverse=True), [], [], [], 0

    def kill(replica):
        for request in replica.held:
            request.is_over, request.tokens = True, []

    while not all(each.is_over for each in everyone):
        replica = min(ready + released, key=lambda each: min(each.next, each.killed_at), default=Replica(profile))
        now = min(replica.next, replica.killed_at)
        if events and events[-1][0] <= now:
            now, is_request, index = events.pop()
            if not is_request:
                for _ in range(min(changes[index][1], len(ready))):
                    kill(ready.pop(int(rng.random() * len(ready))))
                while len(ready) > changes[index][2]:
                    released.append(ready.pop())
                    released[-1].killed_at = now + grace_s
                ready += [Replica(profile) for _ in range(changes[index][2] - len(ready))]
            elif not (request := everyone[index]).is_over:
                places = [place for each in ready + released for place in (each.waiting, each.running, each.batch)]
                for place in [router, *places]:
                    place[:] = [each for each in place if each is not request]
                request.tries, request.cached, request.tokens = request.tries + 1, 0, []
                request.is_over = request.tries > retries + 1
                router += [request] * (not request.is_over)
        elif now == replica.killed_at:
            kill(replica)
            released.remove(replica)
        else:
            replica.iterate(now)
        while router and ready and (options := candidates(routing, ready, turn, rng)):
            chosen, turn = min(options, key=lambda each: len(each.held)), turn + 1
            chosen.waiting.append(router.pop(0))
            chosen.next = now if chosen.next == np.inf else chosen.next
    return np.array([(each.tokens[0], each.tokens[-1]) if each.tokens else (np.nan, np.nan) for each in everyone]).T
