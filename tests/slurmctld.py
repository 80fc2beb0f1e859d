"""Run a real slurmctld on a slurm.conf, and print the nodes that its power saving leaves on.

Start it under `unshare --net --uts`, so that it has only a loopback interface of its own.
Its arguments are the folder that `.ci/install_slurm` filled, and the file.
"""

import fcntl
import os
import re
import resource
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

SET_FLAGS, SET_ADDRESS, LOOPBACK_UP = 0x8914, 0x8916, 0x49
root, conf = map(Path, sys.argv[1:])
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # One case crashes on purpose.
os.chdir(conf.parent)
socket.sethostname("localhost")
with socket.socket() as handle:
    fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH14x", b"lo", LOOPBACK_UP))
    # Slurm resolves no name unless there is an address besides 127.0.0.1.
    fcntl.ioctl(handle, SET_ADDRESS, struct.pack("16sH2x4s8x", b"lo:1", socket.AF_INET, socket.inet_aton("127.0.0.2")))

with conf.open("a") as file:
    print(
        *("AuthType=auth/none", "CredType=cred/none", "SlurmUser=root", "MailProg=/bin/true", "SlurmdTimeout=0"),
        *(f"StateSaveLocation={conf.parent}", f"SlurmctldPidFile={conf.parent}/pid"),
        f"PluginDir={next(root.glob('usr/lib/*/slurm-wlm'))}",
        *("SuspendRate=0", "SlurmctldParameters=power_save_interval=1"),
        sep="\n",
        file=file,
    )
os.environ["SLURM_CONF"] = str(conf)


def scontrol(*arguments):
    return subprocess.run([root / "usr/bin/scontrol", *arguments], capture_output=True, text=True, timeout=60).stdout


with subprocess.Popen([root / "usr/sbin/slurmctld", "-D", "-i"], stdout=sys.stderr) as server:
    try:
        while "is UP" not in scontrol("ping"):
            assert server.poll() is None, f"slurmctld exited with {server.returncode}"
            time.sleep(0.2)
        for state in (["state=down", "reason=test"], ["state=resume"]):  # The nodes become idle with no slurmd.
            scontrol("update", "nodename=ALL", *state)
        time.sleep(5)
        states = re.findall(r"NodeName=(\S+).* State=(\S+)", scontrol("show", "nodes", "--oneliner"))
        assert states and server.poll() is None
        print(*(name for name, state in states if "POWER" not in state))
    finally:
        server.terminate()
