"""This module checks that benchmark runs can identify a profile, and gives the commands for the missing runs."""

import shlex
from collections.abc import Sequence

import numpy as np

from gpusim.common.errors import GpusimError
from gpusim.fitting.calibration.measurements import Run

SHAPES = ((256, 256), (1024, 1024), (4096, 256))  # These prompt and output lengths identify every cost.
CLIENTS = (1, 8, 32, 128, 512)
SAME_SHAPE = 1.3  # Two requests have the same shape if their lengths are within this ratio.
MIN_LOAD_RATIO = 3


def shapes_of(runs: list[Run]) -> np.ndarray:
    """Return the index of each run's request shape, as [runs]."""
    known: list[tuple[float, float]] = []
    indices = []
    for shape in ((run.input_tokens, run.output_tokens) for run in runs):
        indices.append(next((index for index, each in enumerate(known) if _is_alike(shape, each)), len(known)))
        known += [shape] * (indices[-1] == len(known))
    return np.array(indices)


def require_coverage(runs: list[Run], model: str | None) -> list[str]:
    """Refuse runs that cannot identify a profile, and return warnings about those that barely can.

    The cost of a request and that of its context look alike, unless the batch size varies at two context lengths.
    """
    shapes = shapes_of(runs)
    groups = [[run for run, shape in zip(runs, shapes, strict=True) if shape == each] for each in np.unique(shapes)]
    loads = [[max(run.running, 1) for run in group] for group in groups]
    swept = [group[0] for group, own in zip(groups, loads, strict=True) if max(own) >= MIN_LOAD_RATIO * min(own)]
    missing = [shape for shape in SHAPES if not any(_is_alike(shape, run[:2]) for run in swept)]
    contexts = [run.input_tokens + run.output_tokens / 2 for run in swept] or [1]
    if max(contexts) < 1.5 * min(contexts) or len(runs) < 6:
        found = f"{len(runs)} run(s), with {len(swept)} request shape(s) under both light and heavy load"
        raise GpusimError(f"{found}, cannot identify a profile; add: {command_for(missing or SHAPES, CLIENTS, model)}")
    if len(swept) < len(SHAPES):
        return [
            f"only two request shapes were swept, so others may be far off; add: {command_for(missing, CLIENTS, model)}"
        ]
    return []


def command_for(shapes: Sequence[tuple[int, int]], clients: tuple[int, ...], model: str | None) -> str:
    """Return a line for a POSIX shell that benchmarks one replica at these shapes and numbers of clients.

    Each run has a seed of its own. Otherwise it would repeat earlier prompts, which the server has in its prefix cache.
    """
    lengths = " ".join(f"{prompt}:{output}" for prompt, output in shapes)
    return (
        f"for s in {lengths}; do for n in {' '.join(map(str, clients))}; do "
        f"vllm bench serve --model {shlex.quote(model) if model else '$MODEL'} --dataset-name random "
        "--random-input-len ${s%:*} --random-output-len ${s#*:} --ignore-eos --max-concurrency $n "
        "--num-prompts $((8 * n)) --seed $((${s%:*} * 10000 + n)) --save-result --result-dir sweeps; done; done"
    )


def _is_alike(one: tuple[float, ...], other: tuple[float, ...]) -> bool:
    return all(1 / SAME_SHAPE < first / second < SAME_SHAPE for first, second in zip(one, other, strict=True))
