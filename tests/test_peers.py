import pytest
import torch

from benchmarks.peers import PEERS, Unavailable, check


@pytest.mark.parametrize("name", PEERS)
def test_the_benchmarks_peers_simulate_the_same_model(name):
    clusters = 65_536 if name == "C thread" else 128
    try:
        peer = PEERS[name](clusters, torch.device("cpu"))
    except (ImportError, Unavailable) as reason:
        pytest.skip(f"{name}: {reason}")
    check(peer, clusters)
