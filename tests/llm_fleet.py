"""A fleet of LLM engines with lists and one loop over events, to check the compiled engine against."""

import itertools
from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class Request:
    at: float
    prompt: int
    output: int
    names: tuple = ()  # for each token in a whole block of the prompt, a name for the text up to that block's end
    output_names: tuple = ()  # the same for the tokens after those, once the request has ended
    hits: list = field(default_factory=list)  # its hit in each try
    is_looked_up: bool = False
    tries: int = 0
    cached: int = 0
    tokens: list = field(default_factory=list)  # when each came
    is_over: bool = False

    @property
    def size(self):
        return self.prompt + len(self.tokens)


class Replica:
    def __init__(self, profile, block=1):
        self.profile, self.block, self.waiting, self.running, self.batch = profile, block, [], [], []
        self.next = self.killed_at = np.inf
        self.free = []  # the name of each freed token, or None, from the oldest

    def used(self, *others):
        requests = [*self.running, *others]
        own = sum(each.size - len(each.names) for each in requests)
        return own + len({name for each in requests for name in each.names})

    def allocate(self):
        held = {name for each in self.running for name in each.names}
        self.free = [name for name in self.free if name not in held]
        del self.free[: max(0, len(self.free) + self.used() - self.profile.kv_cache_tokens)]

    def release(self, request, names, computed):
        self.running.remove(request)
        held = {name for each in self.running for name in each.names}
        names = names[: computed // self.block * self.block]
        self.free = [name for name in self.free if name is None or name not in names]
        self.free += [None] * max(0, computed - max(len(names), len(request.names)))
        self.free += [name for name in names[::-1] if name not in held]

    def stop(self, request):
        is_decoding = request.cached >= request.size - bool(request.tokens)
        self.release(request, request.names, request.size if is_decoding else request.cached)
        request.cached = 0

    def match(self, request):
        known = {*self.free, *(name for each in self.running for name in each.names)}
        tokens = len(list(itertools.takewhile(known.__contains__, request.names)))
        return min(tokens, request.size - 1) // self.block * self.block

    @property
    def held(self):
        return self.running + self.waiting

    def has_queue(self):
        room = self.profile.max_num_batched_tokens - sum(max(1, each.size - each.cached) for each in self.held[:-1])
        fits = self.used() + sum(each.size for each in self.waiting) <= self.profile.kv_cache_tokens
        return bool(self.waiting) and not (fits and room > 0 and len(self.held) <= self.profile.max_num_seqs)

    def iterate(self, now):
        profile = self.profile
        for request in self.batch:
            if request in self.running and request.cached == request.size:
                request.tokens.append(now)
                request.is_over = len(request.tokens) == request.output
        running = self.running
        self.allocate()
        for request in [each for each in running if each.is_over]:
            self.release(request, request.names + request.output_names, request.size)
        may_admit = self.used() <= profile.kv_cache_tokens
        while self.used() > profile.kv_cache_tokens:
            self.waiting.insert(0, running[-1])
            self.stop(running[-1])
        self.allocate()
        room, self.batch, took = profile.max_num_batched_tokens, [], profile.iteration_s
        while room:
            if len(self.batch) == len(running):
                if not (may_admit and self.waiting and len(running) < profile.max_num_seqs):
                    break
                if self.used(request := self.waiting[0]) > profile.kv_cache_tokens:
                    break
                request.cached = self.match(request)
                request.hits += [request.cached] * (not request.is_looked_up)
                request.is_looked_up = True
                running.append(self.waiting.pop(0))
                self.allocate()
            self.batch.append(request := running[len(self.batch)])
            before, after = request.cached, min(request.size, request.cached + room)
            if request.tokens and request.size - before == 1:
                took += profile.decode_request_s + profile.context_token_s * after
            else:
                took += profile.prompt_token_s * (after - before) + profile.prompt_quadratic_s * (after**2 - before**2)
            request.cached, room = after, room - (after - before)
        self.next = now + took if self.held else np.inf


def best_scored(replicas, request):
    held, queues = ([len(getattr(each, name)) for each in replicas] for name in ("held", "waiting"))
    if max(held) - min(held) > 64 and max(held) > 1.5 * min(held):
        return replicas

    def score(each):
        queue = (max(queues) - len(each.waiting)) / max(max(queues) - min(queues), 1)
        free = (each.profile.kv_cache_tokens - each.used()) / each.profile.kv_cache_tokens
        match = each.match(request) / request.prompt
        return (3 * match if match >= 0.1 else 0) + 2 * queue + 2 * free

    return [max(replicas, key=score)]


def candidates(routing, ready, turn, rng, request):
    """The replicas of which the least busy gets the request. The first wins a tie."""
    if routing in ("random", "two_choices"):
        first = ready[int(rng.random() * len(ready))]
        rest = [each for each in ready if each is not first] * (routing == "two_choices")
        return [first, rest[int(rng.random() * len(rest))]] if rest else [first]
    in_turn = ready[turn % len(ready) :] + ready[: turn % len(ready)]
    if routing == "prefix":
        return best_scored(in_turn, request)
    if routing == "shared":
        return [each for each in in_turn if not each.has_queue()]
    return in_turn[:1] if routing == "round_robin" else in_turn


def simulate(profile, log, changes, routing, rng, grace_s, timeout_s=np.inf, retries=0, block=1):
    """Each request's first and last token, or NaN if it is dropped, and the tokens that hit and that were looked up.

    `changes` are (time, failures, ready replicas).
    """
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
                ready += [Replica(profile, block) for _ in range(changes[index][2] - len(ready))]
            elif not (request := everyone[index]).is_over:
                for each in (each for each in ready + released if request in each.running):
                    each.stop(request)
                places = [place for each in ready + released for place in (each.waiting, each.batch)]
                for place in [router, *places]:
                    place[:] = [each for each in place if each is not request]
                request.tries, request.cached, request.tokens = request.tries + 1, 0, []
                request.is_looked_up, request.is_over = False, request.tries > retries + 1
                router += [request] * (not request.is_over)
        elif now == replica.killed_at:
            kill(replica)
            released.remove(replica)
        else:
            replica.iterate(now)
        while router and ready and (options := candidates(routing, ready, turn, rng, router[0])):
            chosen, turn = min(options, key=lambda each: len(each.held)), turn + 1
            chosen.waiting.append(router.pop(0))
            chosen.next = now if chosen.next == np.inf else chosen.next
    tokens = np.array([(each.tokens[0], each.tokens[-1]) if each.tokens else (np.nan, np.nan) for each in everyone]).T
    return tokens, sum(sum(each.hits) for each in everyone), sum(each.prompt * len(each.hits) for each in everyone)
