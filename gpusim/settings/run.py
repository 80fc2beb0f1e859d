"""The settings of a whole command."""

from collections.abc import Mapping
from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic import Field

from gpusim.settings.agent import AgentSettings, BPTTSettings, BufferSettings, DQNSettings
from gpusim.settings.env import MAX_PRICE, EnvSettings, Routing
from gpusim.settings.fields import Count, NonNegative, Plugin, Positive, Whole, settings
from gpusim.settings.pull import PullSettings
from gpusim.settings.rules import Measured, Rules, Signal
from gpusim.settings.serve import ServeSettings
from gpusim.settings.workload import WorkloadSettings

Limit = Annotated[int, Field(ge=1, le=2**31)]
Assumable = Literal[
    "env.cold_start_s", "env.metric_delay_s", "env.slots_per_gpu", "env.min_gpus", "env.max_gpus", "env.gpu_hour_price"
]
LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "wait": "wait"}  # An SLO can limit these. Reports show the values.


@settings
class TrainSettings:
    total_steps: Count = 1_000_000  #: Transitions in the run, summed over clusters and ranks.
    #: Seconds to train for, in place of `train.total_steps`. Such a run is not reproducible.
    max_seconds: Positive | None = None
    log_lines: Count = 20  #: Validations in a run. Each writes one log line.
    checkpoint_s: NonNegative = 30.0  #: Seconds between checkpoints.
    demonstrations: str | None = None  #: Demonstration file to clone, or to take a warm start from.


@settings
class EvalSettings:
    seed: Whole | None = None  #: Seed of the episodes that choose and score policies. If unset, it is `seed`.
    episodes: Count = 16_384  #: Episodes that the classic model is scored on.
    draws: Annotated[int, Field(ge=1, le=100_000)] = 4  #: Draws of the arrivals that a fleet is scored on.
    #: Seconds that a fleet runs before the scored span. If unset, it is an hour, or a week on `batch`.
    warm_up_s: NonNegative | None = None
    replay: bool | Literal["auto"] = "auto"  #: Whether to run the event simulation too. `auto` runs it with an SLO.
    #: How requests reach replicas, in both simulations and in the env: through one `shared` queue, or by `random`,
    #: `round_robin`, `two_choices` or `least_busy` routing to a queue on each. On `llm`, `prefix` prefers the replica
    #: that has the prompt's start in its cache. `auto` is what the platform in `current` does, and otherwise a
    #: Kubernetes Service's `random`. The classic model and `batch` have only `shared`.
    routing: Routing | Literal["auto"] = "auto"
    #: Most requests in an event simulation. Beyond this, it simulates a sample of the hours.
    replay_requests: Annotated[int, Field(ge=1000, le=10**10)] = 30_000_000


@settings
class SloSettings:
    p95_wait_s: NonNegative | None = None  #: Limit on the p95 wait in the queue, in seconds.
    p99_wait_s: NonNegative | None = None  #: Limit on the p99 wait in the queue, in seconds.
    p95_ttft_s: Positive | None = None  #: Limit on the p95 time to first token (TTFT) of `env=llm`, in seconds.
    p99_ttft_s: Positive | None = None  #: Limit on the p99 TTFT of `env=llm`, in seconds.
    p95_tpot_s: Positive | None = None  #: Limit on the p95 time per output token (TPOT) of `env=llm`, in seconds.
    p99_tpot_s: Positive | None = None  #: Limit on the p99 TPOT of `env=llm`, in seconds.
    #: Seconds in each window in which the limits must hold. If unset, the scored span is one window.
    every_s: Positive | None = None
    miss_share: Annotated[float, Field(ge=0, lt=1)] = 0.0  #: Share of the windows that may miss a limit.

    def __post_init__(self) -> None:
        if self.every_s is not None and not limits_of(vars(self)):
            raise ValueError("slo.every_s needs a limit; add slo.p95_wait_s, or for env=llm slo.p95_ttft_s")
        if self.miss_share and self.every_s is None:
            raise ValueError("slo.miss_share is a share of windows; add slo.every_s, such as 3600")


def limits_of(slo: Mapping[str, Any]) -> dict[tuple[str, int], float]:
    """Return the limits that are set, by latency and percentile, as in {('wait', 95): 5}. Reports show the first."""
    keys = {(latency, rank): f"p{rank}_{latency}_s" for latency in LATENCIES for rank in (95, 99)}
    return {pair: slo[key] for pair, key in keys.items() if slo.get(key) is not None}


@settings
class TuneSettings:
    candidates: Annotated[int, Field(ge=4, le=200_000)] = 1024  #: Settings that are tried for each autoscaler.
    #: Largest share of their capacity that replicas lack in a world. 0 turns the worlds off, so that settings need only
    #: meet the SLO on the fit days as they were.
    margin: Annotated[float, Field(ge=0, le=0.9)] = 0.1
    #: Perturbed fleets on which settings are chosen. Confidence is measured on twice as many others.
    worlds: Annotated[int, Field(ge=4, le=10_000)] = 50
    confidence: Annotated[float, Field(gt=0, le=1)] = 0.9  #: Share of the worlds in which the SLO must hold.
    #: Share of the bill that a change must save. If `current` holds and the best edit saves less, `current` is kept.
    min_saving: Annotated[float, Field(ge=0, le=1)] = 0.05
    lower_minimum: bool = False  #: Whether the minimum size in `current` may be lowered.
    signals: tuple[Signal, ...] | Literal["all"] = ()  #: Signals to compare. KEDA is tuned on each of them too.
    #: Serving profiles to choose among, such as one for each type of GPU. Any `env.profile` is today's, and joins them.
    profiles: tuple[str, ...] = ()
    #: Price of one GPU for an hour, for each of `tune.profiles`. If unset, all have `env.gpu_hour_price`.
    gpu_hour_prices: tuple[Annotated[float, Field(ge=0, le=MAX_PRICE)], ...] = ()
    #: Mean seconds that a replica takes to start, for each of `tune.profiles`. If unset, all have `env.cold_start_s`.
    cold_starts_s: tuple[NonNegative, ...] = ()
    routers: tuple[Routing, ...] = ()  #: Values of `eval.routing` to choose among. Today's routing joins them.

    def __post_init__(self) -> None:
        for key in ("gpu_hour_prices", "cold_starts_s"):
            if len(getattr(self, key)) not in (0, len(self.profiles)):
                raise ValueError(f"give tune.{key} one entry for each of the {len(self.profiles)} in tune.profiles")
        if len(set(self.profiles)) < len(self.profiles):
            raise ValueError("a profile is listed twice in tune.profiles; list each once")


@settings
class RecordSettings:
    policy: str = "optimal"  #: Policy to record, by any name that `policies` takes.
    steps: Count = 512  #: Steps to record in each cluster.


@settings
class CalibrateSettings:
    max_num_seqs: Limit | None = None  #: Most requests in a batch. If no file says, it is left open.
    max_num_batched_tokens: Limit | None = None  #: Most tokens in an iteration. If no file says, it is left open.
    kv_cache_tokens: Limit | None = None  #: Tokens that the KV cache holds. If no file says, it is fitted or left open.
    gpus_per_replica: Limit | None = None  #: GPUs in a replica. If no file says, it is left open.
    #: Share of the benchmarks' prompt tokens that hit the prefix cache. If no file says, it is 0.
    prefix_hit_rate: Annotated[float, Field(ge=0, lt=1)] | None = None


@settings
class RunSettings:
    seed: Whole = 0  #: Seed of every random stream.
    device: str = "auto"  #: Torch device, such as `cpu` or `cuda:1`. `auto` picks CUDA if there is one.
    compile: bool | Literal["auto"] = "auto"  #: Whether to compile. `auto` compiles where that saves time.
    #: Folder for the results, or the file that `export`, `record` or `calibrate` writes. If unset, results go to a new
    #: folder under `runs/`.
    out: str | None = None
    resume: str | None = None  #: Run folder whose training is continued.
    run: str | None = None  #: Run folder to export or serve, or to take the fleet, the traffic and the SLO from.
    runs: str | None = None  #: Folder of the runs that `aggregate` summarises.
    split: Literal["test", "all"] = "test"  #: Part of the load that is scored.
    policies: tuple[str, ...] | None = None  #: Names of the policies to score. If unset, the command chooses.
    #: Whether to exit with status 3 if the recommendation of `tune`, or a policy of `compare`, misses the SLO.
    fail_on_miss: bool = False
    plugins: dict[str, Plugin] = field(default_factory=dict)  #: Your own policies, by name.
    current: str | None = None  #: Manifest of the autoscaler that runs today.
    observed: str | None = None  #: File with the real fleet's history, for `check`.
    benchmarks: str | None = None  #: File, folder or pattern of the benchmarks that `calibrate` fits.
    #: Signal that the metrics in `current` measure, or one for each metric, where their names do not say.
    current_signal: Measured | tuple[Measured, ...] | None = None
    #: Whether `tune` and `check` go on where `current` has triggers that cannot be simulated, and leave those out.
    current_in_part: bool = False
    #: Keys whose values are guesses. A preset lists its own, and a key leaves the list when it is given or measured. On
    #: your own traffic, `current` replaces what it can, and `tune` covers a wide range of a time and asks for slots.
    assumed: tuple[Assumable, ...] = ()

    env: EnvSettings = field(default_factory=EnvSettings)
    workload: WorkloadSettings = field(default_factory=WorkloadSettings)
    buffer: BufferSettings = field(default_factory=BufferSettings)
    agent: AgentSettings = field(default_factory=DQNSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    slo: SloSettings = field(default_factory=SloSettings)
    rules: Rules = field(default_factory=Rules)
    tune: TuneSettings = field(default_factory=TuneSettings)
    record: RecordSettings = field(default_factory=RecordSettings)
    calibrate: CalibrateSettings = field(default_factory=CalibrateSettings)
    pull: PullSettings = field(default_factory=PullSettings)
    serve: ServeSettings = field(default_factory=ServeSettings)

    @property
    def learns_slo(self) -> bool:
        """Return whether there is an SLO, and a built-in agent that trains to meet it."""
        can_learn = isinstance(self.agent, BPTTSettings) and self.agent.constrained and not self.workload.paths
        return can_learn and bool(limits_of(vars(self.slo)))

    @property
    def eval_seed(self) -> int:
        return self.seed if self.eval.seed is None else self.eval.seed
