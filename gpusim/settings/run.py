"""The settings of a whole command."""

from collections.abc import Mapping
from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic import Field

from gpusim.settings.agent import AgentSettings, BufferSettings, DQNSettings
from gpusim.settings.env import EnvSettings
from gpusim.settings.fields import Count, NonNegative, Plugin, Positive, Whole, settings
from gpusim.settings.rules import Rules, Signal
from gpusim.settings.workload import WorkloadSettings

Limit = Annotated[int, Field(ge=1, le=2**31)]
LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "wait": "wait"}  # that an objective can limit, with their names in reports


@settings
class TrainSettings:
    total_steps: Count = 1_000_000  # transitions, summed over clusters
    max_seconds: Positive | None = None  # replaces total_steps; such a run is not reproducible
    log_lines: Count = 20
    checkpoint_s: NonNegative = 30.0
    demonstrations: str | None = None


@settings
class EvalSettings:
    seed: Whole | None = None  # of the episodes that policies are chosen and scored on; unset: `seed`
    episodes: Count = 16_384  # classic
    draws: Annotated[int, Field(ge=1, le=100_000)] = 4  # fleets: draws of the arrivals over the scored span
    warm_up_s: NonNegative | None = None  # fleets; unset: an hour for inference, a week for batch
    replay: bool | Literal["auto"] = "auto"  # simulate every request too; auto: with an objective
    routing: Literal["shared", "least_busy", "random"] = "shared"  # in the replay
    replay_requests: Annotated[int, Field(ge=1000, le=10**10)] = 30_000_000  # of more, only some hours are replayed


@settings
class ObjectiveSettings:
    p95_wait_s: NonNegative | None = None
    p99_wait_s: NonNegative | None = None
    p95_ttft_s: Positive | None = None  # time to first token, for env=llm
    p99_ttft_s: Positive | None = None
    p95_tpot_s: Positive | None = None  # time per output token, as a request's own mean
    p99_tpot_s: Positive | None = None
    every_s: Positive | None = None  # the window in which each must hold; unset: the whole span
    miss_share: Annotated[float, Field(ge=0, lt=1)] = 0.0  # of the windows

    def __post_init__(self) -> None:
        if self.every_s is not None and not limits_of(vars(self)):
            raise ValueError("slo.every_s needs a limit; add slo.p95_wait_s, or for env=llm slo.p95_ttft_s")
        if self.miss_share and self.every_s is None:
            raise ValueError("slo.miss_share is a share of windows; add slo.every_s, such as 3600")


def limits_of(slo: Mapping[str, Any]) -> dict[tuple[str, int], float]:
    """Those that are set, by latency and percentile, as in {('wait', 95): 5}. The first leads in reports."""
    keys = {(latency, rank): f"p{rank}_{latency}_s" for latency in LATENCIES for rank in (95, 99)}
    return {pair: slo[key] for pair, key in keys.items() if slo.get(key) is not None}


@settings
class TuneSettings:
    candidates: Annotated[int, Field(ge=4, le=200_000)] = 1024  # settings tried for each autoscaler
    margin: Annotated[float, Field(ge=0, le=0.9)] = (
        0.1  # the share of capacity that tuned settings must be able to lose
    )
    signals: tuple[Signal, ...] | Literal["all"] = ()  # KEDA is tuned on each of these too, to compare them


@settings
class RecordSettings:
    policy: str = "optimal"
    steps: Count = 512


@settings
class CalibrateSettings:
    """The engine's limits. Unset, they come from the files; or else the cache is fitted, and the others assumed."""

    max_num_seqs: Limit | None = None
    max_num_batched_tokens: Limit | None = None
    kv_cache_tokens: Limit | None = None
    gpus_per_replica: Limit | None = None


@settings
class RunSettings:
    seed: Whole = 0
    device: str = "auto"
    compile: bool | Literal["auto"] = "auto"
    out: str | None = None
    resume: str | None = None
    run: str | None = None  # the run to export, or to take the fleet and the traffic from
    runs: str | None = None  # the folder of runs to aggregate
    split: Literal["test", "all"] = "test"
    policies: tuple[str, ...] | None = None
    plugins: dict[str, Plugin] = field(default_factory=dict)  # the user's own policies, by name
    current: str | None = None  # the file of the autoscaler that runs today
    observed: str | None = None  # the real fleet's history, for `check`
    benchmarks: str | None = None  # the files that `calibrate` fits
    current_signal: Signal | tuple[Signal, ...] | None = None  # what its metrics measure

    env: EnvSettings = field(default_factory=EnvSettings)
    workload: WorkloadSettings = field(default_factory=WorkloadSettings)
    buffer: BufferSettings = field(default_factory=BufferSettings)
    agent: AgentSettings = field(default_factory=DQNSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    slo: ObjectiveSettings = field(default_factory=ObjectiveSettings)
    rules: Rules = field(default_factory=Rules)
    tune: TuneSettings = field(default_factory=TuneSettings)
    record: RecordSettings = field(default_factory=RecordSettings)
    calibrate: CalibrateSettings = field(default_factory=CalibrateSettings)

    @property
    def eval_seed(self) -> int:
        return self.seed if self.eval.seed is None else self.eval.seed
