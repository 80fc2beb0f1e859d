"""`gpusim.score`, and its results in `aggregate`."""

import numpy as np
import pytest
import torch

import gpusim
from gpusim.adapters.gymnasium import GymVectorEnv

BRIEF = ["eval.episodes=32", "env.max_steps=10", "compile=false", "device=cpu"]


def queue_plus(extra):
    return lambda obs: obs["queue_size"] + extra - obs["active_gpus"]


def test_a_function_is_scored_on_the_protocols_episodes_beside_the_yardsticks():
    policies = gpusim.score(queue_plus(2), "easy", [*BRIEF, "seed=7"]).summary["policies"]
    assert list(policies) == ["policy", "random", "constant", "static", "queue", "base_stock", "optimal"]
    rule = ["policies=[queue]", "rules.queue.extra_gpus=2"]
    for seed, is_same in ((1000, True), (7, False)):
        compared = gpusim.compare("easy", [*BRIEF, *rule, f"eval.seed={seed}"]).summary["policies"]["queue"]
        assert (policies["policy"]["return_mean"] == compared["return_mean"]) == is_same
    other_episodes = gpusim.score(queue_plus(2), "easy", [*BRIEF, "eval.seed=7", "policies=[]"]).summary["policies"]
    assert other_episodes["policy"]["return_mean"] == compared["return_mean"]


def test_aggregate_pools_each_label_over_seeds_and_tasks(tmp_path):
    shares = {"few": [], "many": []}
    for label, extra in (("few", 1), ("many", 5)):
        for task in ("easy", "medium"):
            result = gpusim.score(queue_plus(extra), task, [*BRIEF, "policies=[]"], label=label)
            result.save(tmp_path / label / task)
            shares[label].append(result.summary["policies"]["policy"]["share_of_optimum"])
    pooled = gpusim.aggregate(tmp_path)["across_tasks"]
    found = {row["settings"]["agent.name"]: row["share_of_optimum"]["iqm"] for row in pooled}
    assert found == pytest.approx({label: np.mean(each) for label, each in shares.items()})


class Counter:
    """This actor asks for one more GPU in each step since its last reset."""

    steps = 0

    def reset(self, starts):
        self.steps = np.zeros(len(starts), int) if starts.all() else self.steps * ~starts

    def __call__(self, features):
        self.steps = self.steps + 1
        return self.steps


def test_an_adapters_actor_is_reset_at_each_episode_and_between_scorings():
    policy = GymVectorEnv(1, "easy", overrides=["agent.anchor=false"], discrete=True).policy(Counter())
    env = gpusim.make_env("easy", 2, "cpu", 0, ["env.max_steps=[2,3]", "compile=false"])
    sizes = [env.step(policy(env.get_observations()))[3]["final_obs"]["active_gpus"].tolist() for _ in range(5)]
    assert sizes == [[1, 1], [2, 2], [1, 3], [2, 1], [1, 2]]
    keys = ["eval.episodes=4", "env.max_steps=5", "policies=[]"]
    for _ in range(2):
        assert gpusim.score(policy, "easy", keys).summary["policies"]["policy"]["cost"] == 2.5 * (1 + 2 + 3 + 4 + 5)


@pytest.mark.parametrize(
    ("policy", "env", "keywords", "message"),
    [
        (object(), "easy", {}, "no policy"),
        (lambda obs: torch.zeros(3), "easy", {}, "a GPU delta for each cluster"),
        (queue_plus(1), None, {}, "name of an env"),
        (queue_plus(1), "easy", {"label": "a\nb"}, "one line"),
    ],
)
def test_bad_input_gets_one_line(policy, env, keywords, message):
    with pytest.raises(gpusim.GpusimError, match=message):
        gpusim.score(policy, env, [*BRIEF, "policies=[]"], **keywords)
