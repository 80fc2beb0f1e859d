import json
import os
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

from docs import generate_settings
from gpusim.commands.config.messages import all_keys
from gpusim.rl.training import Training
from tests.helpers import for_scoring, problem

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
QUICK = ("train.total_steps=64", "env.num_envs=32", "train.log_lines=1", "eval.episodes=16", "policies=[]")


def blocks(page, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", page.read_text(), re.DOTALL)


def follow(page):
    """Save each block that opens with a file's name, and run the other Python blocks."""
    namespace = {}
    for block in blocks(page, "python|yaml"):
        if name := re.match(r"# (\S+\.(py|yaml))\n", block):
            Path(name[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(name[1]).write_text(block)
        else:
            exec(block, namespace)
    return namespace


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.lstrip().startswith("gpusim ")]


@pytest.fixture
def folder(cli, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for module in ("mine", "mine.fleet", "fleet", "lab"):
        sys.modules.pop(module, None)


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "docs/reference/api.md",
        "docs/reference/adapters.md",
        "docs/reference/performance.md",
        "docs/how-to/demonstrations.md",
    ],
)
def test_python_examples_run(cli, name):
    if 'load_policy("runs/a")' in "".join(blocks(ROOT / name, "python")):
        cli.summary("train", "env=hard", "env.max_steps=20", *QUICK, out="runs/a")
    assert len(follow(ROOT / name)) > 1


def test_own_classes_give_the_same_metrics_from_python_and_from_config(cli, folder):
    page = ROOT / "docs/how-to/own-policy.md"
    from_python = follow(page)["metrics"][4]  # a share of 0.2
    (command,) = commands(page)
    listed = cli.summary(*command[:-1], "device=cpu", "plugins.headroom.share=0.2")["policies"]["headroom"]
    assert listed["return_mean"] == pytest.approx(from_python["return_mean"])
    assert "cannot import fleet.Nothing" in cli.error(*command, "plugins.headroom._target_=fleet.Nothing")
    assert "this env lacks" in cli.error(*command, "env=easy")
    assert "cannot build" in cli.error(*command, "+workload.plugin.minute=1")


def test_an_own_agent_and_buffer_train_resume_and_are_scored(cli, folder, monkeypatch):
    page = ROOT / "docs/how-to/own-agent.md"
    follow(page)
    train, resume, compare = commands(page)
    small = ("device=cpu", "env.num_envs=64", "train.total_steps=6400", "train.log_lines=2", "eval.episodes=256")
    train = (*train[:-1], *small, "policies=[random]")
    unbroken, advance = cli.summary(*train, out="unbroken"), Training.advance
    metrics = unbroken["policies"]
    assert metrics["QLearning"]["return_mean"] > metrics["random"]["return_mean"] + 100

    def stop_half_way(self):
        advance(self)
        if self.share_done == 0.5:
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Training, "advance", stop_half_way)
        assert "resume=runs/mine" in cli(*train, "out=runs/mine").err
    assert "never names code" in cli.error("train", "resume=runs/mine")
    assert cli(*resume).code == 0
    assert json.loads(Path("runs/mine/summary.json").read_text()) == unbroken
    compared = cli.summary(*compare, *for_scoring(small))["policies"]["runs/mine"]
    assert compared["return_mean"] == metrics["QLearning"]["return_mean"]
    assert cli.summary(*train, "buffer.candidates=1", out="uniform")["policies"] != metrics


def test_a_run_folder_cannot_name_code_to_run(cli, folder):
    Path("mine/workload").mkdir(parents=True)
    Path("mine/fleet.py").write_text("import numpy\nflat = lambda: numpy.ones_like")
    Path("mine/workload/flat.yaml").write_text("defaults: [base]\ndays: 0.01\nplugin: {_target_: fleet.flat}")
    own = ("--config-dir", "mine", "workload=flat")
    cli.summary("train", *own, *QUICK)
    assert cli("train", "resume=run", *own, "train.total_steps=128").code == 0
    assert "never names code" in cli.error("train", "resume=run")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("fleet.flat", "os.mkdir\n    path: code-ran"))
    assert "never names code" in cli.error("export", "run=run", *own)
    assert not Path("code-ran").exists()


def short_walk_through():
    """Return the first tutorial with six hours in place of four days."""
    text = (ROOT / "docs/tutorials/walkthrough.md").read_text().replace("4 * 1440", "360").replace("% 500", "% 100")
    (page := Path("short.md")).write_text(text.replace("pull.days=4", "pull.days=0.25"))
    return page


def walk_through_from_the_pulled_folder(cli, page):
    _, check, tune, compare = commands(page)
    fitted = dict(key.split("=") for key in cli(*check).out.splitlines()[-1].split()[3:])
    # The arrivals are smoother than is assumed, and a fit under the assumed CV finds shorter requests.
    assert float(fitted["workload.duration_s"]) == pytest.approx(2.4, rel=0.05)
    assert not {"env.slots_per_gpu", "workload.arrival_cv"} & fitted.keys()
    assert cli(*tune, "tune.candidates=32", "tune.worlds=8").out.startswith("Apply the tuned hpa.yaml: it saves")
    assert "minReplicas: 4  # one for each zone" in Path("runs/tuned/hpa.yaml").read_text()
    before, after = cli.summary(*compare[:-1])["policies"].values()
    assert after["cost"] < before["cost"] and after["replay"]["meets_objective"]


def test_the_walk_through_ends_in_a_cheaper_manifest(cli):
    """The folder is what the tutorial's pull wrote. test_kubernetes.py runs all of it against the real programs."""
    shutil.copytree(ROOT / "tests/data/walkthrough", "ocr")
    Path("hpa.yaml").write_text(blocks(page := short_walk_through(), "yaml")[0])
    walk_through_from_the_pulled_folder(cli, page)


def test_the_llm_walk_through_ends_in_a_diff_that_holds_in_every_hour(cli):
    page = Path("short.md")
    page.write_text((ROOT / "docs/tutorials/llm-walkthrough.md").read_text().replace("2 * 86_400", "2 * 3600"))
    follow(page)
    calibrate, tune, _ = commands(page)
    assert cli(*calibrate).code == 0
    summary = cli.summary(*tune[:-1], "tune.candidates=16", "tune.margin=0", "eval.warm_up_s=900")
    tuned, current = (summary["policies"][name]["replay"] for name in ("keda_tuned", "current"))
    assert tuned["hours_missed"] == 0 and tuned["worst_hour_ttft_s"] < 2 and tuned["cost"] < current["cost"]
    assert "-  minReplicaCount: 8" in summary["recommended"]["diff"]


def test_the_commands_on_prices_and_supply_are_valid(cli):
    page = ROOT / "docs/how-to/price-supply.md"
    Path("spot.csv").write_text(blocks(page, "text")[0])
    listed = [*commands(page), *commands(ROOT / "docs/how-to/tune-slurm.md")]
    assert len(listed) == 4
    for _, *overrides in listed:
        built = problem(*["env=inference"] * (not overrides[0].startswith("env=")), *overrides, "workload.days=0.1")
        assert built.spec.model.supply.itemises


def test_the_reference_of_keys_is_up_to_date():
    assert generate_settings.PAGE.read_text(encoding="utf-8") == generate_settings.render(), "run `make docs`"


def test_the_reference_describes_every_key():
    settings = generate_settings.all_settings()
    assert set(all_keys()) <= {setting.key for setting in settings}
    assert [setting.key for setting in settings if not setting.meaning] == [], "add a `#:` comment to each field"


def mentioned_keys(text):
    """Return the dotted keys in a page's inline code, shell commands and Python overrides."""
    fenced = re.findall(r"```(\w*)\n(.*?)```", text, re.DOTALL)
    code = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    code += [block for language, block in fenced if language in ("sh", "console")]
    code += [key for language, block in fenced if language == "python" for key in re.findall(r'"([\w.]+)=', block)]
    groups = "|".join({key.partition(".")[0] for key in all_keys() if "." in key})
    found = re.findall(rf"(?<![\w./])(?:{groups})(?:\.\w+(?:\[\])?)+\(?", " ".join(code))
    return {key for key in found if not key.endswith(("(", ".py", ".json", ".yaml", ".md"))}


def test_keys_are_found_in_prose_commands_and_python():
    text = '`agent.days`, `env.step()`\n```sh\npython train.py slo.p1=2\n```\n```python\nenv.x(["tune.a.b=1"])\n```'
    assert mentioned_keys(text) == {"agent.days", "slo.p1", "tune.a.b"}


def test_every_key_that_the_docs_mention_exists():
    keys = {setting.key for setting in generate_settings.all_settings()}
    groups = {key[: dot.start()] for key in keys for dot in re.finditer(r"\.", key)}
    of_plugins = {"agent._target_", "buffer._target_", "buffer.alpha", "buffer.beta", "agent.epsilon"}
    unknown = {page.name: mentioned_keys(page.read_text()) - keys - groups - of_plugins for page in PAGES}
    assert {name: found for name, found in unknown.items() if found} == {}


def links(page):
    """Return the file and the anchor of each link within the repository."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        if anchor:
            prose = re.sub(r"```.*?```", "", target.read_text(), flags=re.DOTALL)
            headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings], target


def test_the_index_lists_every_page():
    listed = {target for target, _ in links(ROOT / "docs/README.md")}
    assert [page for page in PAGES if page.name != "README.md" and page.resolve() not in listed] == []


def test_the_pages_that_the_source_names_exist():
    sources = "".join(path.read_text() for path in (ROOT / "gpusim").rglob("*.py"))
    assert [name for name in re.findall(r"docs/[\w/-]+\.md", sources) if not (ROOT / name).exists()] == []
