"""The C peer is a PufferLib-style loop on one thread. It writes in place, and has six simpler features of its own."""

import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import Unavailable

COUNTS = ("time_step", "active_gpus", "queue_size", "incoming_jobs")
OBS = np.dtype([*((name, "i4") for name in COUNTS), ("current_budget", "f8"), ("policy", "f4", 6)])
OUTPUTS = {"reward": "f4", "done": "u1", "jobs_processed": "i4", "total_reward": "f8"}


class CThread:
    def __init__(self, clusters: int, device: object) -> None:
        if shutil.which("cc") is None:
            raise Unavailable("there is no C compiler, cc")
        with tempfile.TemporaryDirectory() as folder:
            source, built = Path(__file__).with_name("harness.c"), f"{folder}/peer.so"
            flags = ["-O3", "-march=native", "-shared", "-fPIC", "-fvisibility=protected"]
            subprocess.run(["cc", *flags, str(source), "-o", built, "-lm"], check=True)
            self.library = ctypes.CDLL(built)
        self.clusters = ctypes.c_int.in_dll(self.library, "clusters").value
        if clusters != self.clusters:
            raise Unavailable(f"it has a fixed {self.clusters:,} clusters")
        self.library.start()
        self.step = self.library.step_all

    def hold(self, actions: np.ndarray) -> None:
        self._array("action", "f4")[:] = actions

    def last(self) -> dict[str, Any]:
        final = self._array("final_obs", OBS)
        outputs = {name: self._array(name, dtype) for name, dtype in OUTPUTS.items()}
        return outputs | {name: final[name] for name in (*COUNTS, "current_budget")}

    def _array(self, name: str, dtype: Any) -> np.ndarray:
        memory = (ctypes.c_char * (self.clusters * np.dtype(dtype).itemsize)).in_dll(self.library, name)
        return np.frombuffer(memory, dtype)
