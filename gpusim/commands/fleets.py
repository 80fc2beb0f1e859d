"""The fleets that `tune` chooses among: each of `tune.profiles` behind each of `tune.routers`, and today's fleet."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gpusim.commands.inputs import Inputs, inputs_of
from gpusim.commands.platform import fill_settings
from gpusim.commands.questions import problem_of
from gpusim.common.errors import GpusimError
from gpusim.evaluation.feasibility import why_impossible
from gpusim.settings.profile import is_cache_a_minimum, read_profile, shipped_profiles
from gpusim.settings.run import RunSettings
from gpusim.sim.services import resolve_routing
from gpusim.tuning.choice import SloStatus, Tuned
from gpusim.workloads.workload import OwnWorkload, Workload

SCREENING_SHARE, FEWEST_SCREENED = 1 / 8, 64  # A screening tries this share of the candidates, if that is this many.
# A fleet goes on to whole searches, and then to those of all systems, if its bill is within these shares of the lowest.
NEAR, CLOSE = 0.25, 0.1
STATUSES = {SloStatus.FULLY: "holds", SloStatus.ON_FIT_DAYS: "holds_on_fit_days", SloStatus.NOT: "misses"}


@dataclasses.dataclass(frozen=True, eq=False)
class Fleet:
    settings: RunSettings  # With these, `tune` would run on this fleet alone.
    is_today: bool
    inputs: Inputs | None  # It is None for a fleet that cannot take the load's requests.
    refusal: str | None = None  # This says why the fleet cannot meet the SLO at any size.


class Best(NamedTuple):
    """The best tuned policy of one fleet."""

    policy: str
    tuned: Tuned


def has_choice(settings: RunSettings) -> bool:
    return bool(settings.tune.profiles or settings.tune.routers)


def read_fleets(settings: RunSettings, given: OwnWorkload) -> list[Fleet]:
    """Build every fleet on one reading of the load, with today's first. Bad input is refused before any search."""
    tune, env, shown = settings.tune, settings.env, set[str]()
    if tune.profiles and (env.reserved_gpus or env.spot_share):
        raise GpusimError("reservations and spot have the prices of one type of GPU; remove them, or tune.profiles")
    for listed in tune.routers:
        resolve_routing(env.kind, listed)
    engines, fleets = list(_engines(settings)), []
    workload = Workload.open(settings.workload, given)
    for engine, is_own in engines:
        usual = fill_settings(engine, workload).settings.eval.routing
        for router in dict.fromkeys([*[usual] * (is_own or not tune.routers), *tune.routers]):
            own = engine
            if router != usual:
                own = dataclasses.replace(engine, eval=dataclasses.replace(engine.eval, routing=router))
            fleets.append(_built(own, workload, is_own, is_own and router == usual, shown))
    usable = [each.inputs for each in fleets if each.inputs and not each.refusal]
    if not usable:
        reasons = {each.refusal: each.settings.env.profile for each in fleets}
        named = [f"with {profile}, " * (len(reasons) > 1) + str(reason) for reason, profile in reasons.items()]
        raise GpusimError("; ".join([*(each.partition("; ")[0] for each in named[:-1]), named[-1]]))
    cautions = list(_cautions(settings, usable))
    for inputs in usable:
        inputs.warn(*cautions)
    return fleets


def _engines(settings: RunSettings) -> Iterator[tuple[RunSettings, bool]]:
    """Yield the settings for each profile, and whether it is today's. The size of today's replica fits no other."""
    tune, env, listed = settings.tune, settings.env, []
    columns = (tune.profiles, tune.gpu_hour_prices, tune.cold_starts_s)
    for name, price, start_s in itertools.zip_longest(*columns):
        given = {"gpu_hour_price": price, "cold_start_s": start_s}
        keys: dict[str, Any] = {key: each for key, each in given.items() if each is not None}
        assumed = tuple(key for key in settings.assumed if key.removeprefix("env.") not in keys)
        is_own = env.profile is not None and _place(name) == _place(env.profile)
        if not is_own:
            keys |= {"gpus_per_replica": read_profile(name).gpus_per_replica, "kv_cache_tokens": None}
        try:
            own = dataclasses.replace(env, profile=name, **keys)
        except ValueError as error:
            raise GpusimError(f"{name} in tune.profiles: {error}") from None
        listed.append((dataclasses.replace(settings, env=own, assumed=assumed), is_own))
    if not listed or (env.profile is not None and not any(is_own for _, is_own in listed)):
        yield settings, True
    yield from sorted(listed, key=lambda pair: not pair[1])


def _place(profile: str) -> str | Path:
    return profile if profile in shipped_profiles() else Path(profile).expanduser().resolve()


def _built(settings: RunSettings, workload: Workload, is_own: bool, is_today: bool, shown: set[str]) -> Fleet:
    """Build a fleet. Only today's must be valid, since another's cache or size may not suit the load."""
    filled = fill_settings(settings, workload)
    if (current := filled.current) is not None and not is_own:  # The file's pods are those of another profile.
        filled = filled._replace(current=dataclasses.replace(current, workload=current.workload._replace(gpus=None)))
    try:
        problem = problem_of(filled, workload, advises=True)
    except GpusimError as error:
        if is_today:
            raise
        return Fleet(settings, False, None, str(error))
    inputs = inputs_of(problem, filled.current, filled.note if is_today or not shown else None, shown)
    return Fleet(settings, is_today, inputs, why_impossible(problem))


def _cautions(settings: RunSettings, usable: list[Inputs]) -> Iterator[str]:
    tune, env = settings.tune, settings.env
    if len(tune.profiles) > 1 and not tune.gpu_hour_prices:
        yield "every profile has the price in env.gpu_hour_price; for other types of GPU, add tune.gpu_hour_prices"
    if tune.profiles and env.profile is None and (env.kv_cache_tokens or env.gpus_per_replica):
        yield "each of tune.profiles has its own cache and GPUs; to use those under env., name today's env.profile"
    if small := [name for name in tune.profiles if is_cache_a_minimum(name)]:
        yield f"{', '.join(small)}: the real KV cache is larger than the profile's, which may understate that server"
    if "prefix" in tune.routers and not any(each.problem.spec.scoring.has_prefixes for each in usable):
        yield "with no block hashes or conversations in the load, prefix routing is the same as least_busy"


def for_screening(inputs: Inputs) -> Inputs | None:
    """Return the same fleet with smaller searches, unless the whole ones are small."""
    candidates = round(inputs.settings.tune.candidates * SCREENING_SHARE)
    if candidates < FEWEST_SCREENED:
        return None
    return dataclasses.replace(inputs, problem=inputs.problem.variant(tune={"candidates": candidates}))


def within(share: float, bests: dict[Fleet, Best]) -> list[Fleet]:
    """Return the fleets whose bill is at most this share above that of the best. If none holds, all are returned."""
    first = min((each.tuned for each in bests.values()), key=lambda tuned: tuned.rank)
    if first.status != SloStatus.FULLY:
        return list(bests)
    most = first.loss[-1] + share * abs(first.loss[-1])
    return [fleet for fleet, each in bests.items() if each.tuned.loss[-1] <= most]


def describe(fleets: list[Fleet], bests: dict[Fleet, Best], chosen: Fleet) -> list[dict[str, Any]]:
    """Return the summary's row for each fleet, from the best on the fit part to the worst."""
    rows = []
    for fleet in [*sorted(bests, key=lambda each: bests[each].tuned.rank), *(each for each in fleets if each.refusal)]:
        settings, best = fleet.inputs.settings if fleet.inputs else fleet.settings, bests.get(fleet)
        rows.append(
            {
                "profile": settings.env.profile,
                "routing": settings.eval.routing,
                "gpu_hour_price": dataclasses.asdict(settings.env)["gpu_hour_price"],
                "is_today": fleet.is_today,
                "is_chosen": fleet is chosen,
                "status": STATUSES[best.tuned.status] if best else "impossible",
                "refusal": fleet.refusal,
                "policy": best and best.policy,
                "tried": best and best.tuned.tried,
                "fit": best and best.tuned.fit,
                "frontier": best and best.tuned.frontier,
            }
        )
    return rows
