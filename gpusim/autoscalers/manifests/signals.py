"""Which simulated signal a metric's name or query stands for."""

import re
from dataclasses import dataclass, field

from gpusim.errors import GpusimError
from gpusim.settings.rules import Signal

METRIC_NAMES: dict[Signal, str] = {
    "waiting": "requests_waiting",
    "running": "requests_running",
    "concurrency": "requests_in_flight",
    "arrival_rate": "requests_per_second",
    "utilisation": "slot_utilisation_percent",
}
_UNCLEAR = r"latency|duration|_time|_seconds|token|byte|cache|memory|cpu|error|[*/]|increase\("
_PATTERNS: dict[Signal, str] = {
    "concurrency": r"waiting.*\+.*running|running.*\+.*waiting|in[-_]?flight|concurren|ongoing",
    "arrival_rate": r"rate\(|per[-_]second|(?<![a-z])[rq]ps(?![a-z])",
    "waiting": r"waiting|queue|pending|backlog",
    "running": r"running",
    "utilisation": r"gpu[-_]util|utili[sz]ation[-_]percent|duty[-_]cycle",
}


@dataclass
class SignalChooser:
    """Hands out the user's own choices in order, and otherwise reads the name."""

    given: list[Signal]
    notes: list[str] = field(default_factory=list)

    def __call__(self, text: str, known: Signal | None = None) -> Signal:
        bare = re.sub(r"\{[^}]*\}", "", text.casefold())
        named = (
            None
            if re.search(_UNCLEAR, bare)
            else next((s for s, pattern in _PATTERNS.items() if re.search(pattern, bare)), None)
        )
        signal = self.given.pop(0) if self.given else known or named
        text = " ".join(text.split())[:80]
        if signal is None:
            raise GpusimError(
                f"it is not clear what the metric '{text}' measures; "
                f"add current_signal=, one of {', '.join(METRIC_NAMES)} "
                "(a list, for several metrics)"
            )
        self.notes.append(f"the metric '{text}' is simulated as {signal}")
        return signal
