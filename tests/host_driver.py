"""A stand-in for the CUDA driver. NVRTC builds each kernel, and g++ builds the same source to run on the host.

It shows that the source, the launcher's arguments and the grid are right. It cannot show streams, contexts or speed.
"""

import ctypes
import re
import subprocess
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from gpusim.runtime.kernels import cuda, kernel

ARCHITECTURES = ("sm_80", "sm_90")
SHIM = """
#include <math.h>
#include <string.h>
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __ldg(address) (*(address))
static struct { unsigned x; } blockIdx, blockDim, threadIdx;
%s
extern "C" const long launch_bytes = sizeof(Launch);
extern "C" void run(const Launch* launch, unsigned blocks, unsigned threads) {
  blockDim.x = threads;  // The threads run backwards, so that a reliance on their order shows.
  for (blockIdx.x = blocks; blockIdx.x--;) for (threadIdx.x = threads; threadIdx.x--;) kernel(*launch);
}
"""


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int


class HostDriver:
    def __init__(self, folder, monkeypatch, architectures=ARCHITECTURES):
        self.folder, self.architectures, self._build = folder, architectures, cuda.build
        self.libraries, self.usage, self.launches, self.contexts = [], [], 0, 0
        monkeypatch.setattr(kernel, "backend", lambda device: cuda)
        monkeypatch.setattr(cuda, "driver", lambda: self)
        monkeypatch.setattr(cuda, "cached", lambda source, build: build())
        monkeypatch.setattr(cuda, "build", self.build)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=0))

    def build(self, text, architecture):
        """Keep the most registers and spills over the architectures, and return a host library as the image."""
        reports = "".join(self._build(text, each)[1] for each in self.architectures)
        counts = (re.findall(pattern, reports) for pattern in (r"Used (\d+) registers", r"(\d+) bytes spill stores"))
        self.usage.append(Usage(*(max(map(int, each)) for each in counts)))
        path = self.folder / f"{len(self.usage)}.so"
        flags = ["-std=c++17", "-w", "-ffp-contract=off", "-shared", "-fPIC"]
        subprocess.run(["g++", *flags, "-x", "c++", "-", "-o", path], input=SHIM % text, text=True, check=True)
        return bytes(path), reports

    def cuDeviceGet(self, *_):
        return 0

    cuDevicePrimaryCtxRetain = cuDeviceGet

    def cuCtxPushCurrent_v2(self, context):
        self.contexts += 1

    def cuCtxPopCurrent_v2(self, context):
        self.contexts -= 1

    def cuModuleLoadData(self, module, image):
        self.libraries.append(ctypes.CDLL(image.decode()))
        module._obj.value = len(self.libraries)

    def cuModuleGetFunction(self, function, module, name):
        assert hasattr(self.libraries[module.value - 1], name.decode())
        function._obj.value = module.value

    def cuLaunchKernel(self, function, blocks, y, z, threads, rows, layers, shared, stream, arguments, extra):
        assert (self.contexts, y * z * rows * layers) == (1, 1) and blocks > 0 and threads in (32, 128)
        library = self.libraries[function.value - 1]
        block = ctypes.string_at(arguments._obj.value, ctypes.c_long.in_dll(library, "launch_bytes").value)
        assert len(block) <= 4096

        def launch():
            library.run(block, blocks, threads)

        launch()
        self.launches += 1
        if hasattr(graph := _get_current_dispatch_mode(), "operations"):
            graph.operations.append((launch, (), {}, None))
