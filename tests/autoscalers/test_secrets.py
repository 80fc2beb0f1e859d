"""Nothing from a user's file that gpusim does not use reaches any output but the edited copy."""

import json
import re
import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusim import GpusimError
from gpusim.autoscalers.catalogue import resolve, settings_at
from gpusim.autoscalers.reading import read_manifest
from gpusim.autoscalers.writing import write_manifest
from gpusim.common.files import mode_for_copy
from gpusim.settings.rules import KedaSettings, StaticSettings
from tests.autoscalers.test_editing import CASES, SPEC, TEXTS, points
from tests.autoscalers.test_slurm import CONF, PARALLELCLUSTER

MARKER = "FAKE-SECRET"
SMALL = ("tune.candidates=8", "eval.draws=1", "compile=false", "tune.margin=0", "eval.warm_up_s=300")
SECRET = {"kind": "Secret", "metadata": {"name": MARKER}, "stringData": {"password": MARKER}}


def with_markers(node):
    """Give every mapping one more field."""
    if isinstance(node, dict):
        return {key: with_markers(value) for key, value in node.items()} | {"password": MARKER}
    return list(map(with_markers, node)) if isinstance(node, list) else node


def all_that_is_said(path, point):
    """Return the diff, the notes, the settings and another system's file as one text, and then the edited file."""
    manifest = read_manifest(path)
    base = resolve(manifest.found.rule, SPEC)
    is_static = isinstance(base, StaticSettings)
    tuned = StaticSettings(gpus=7) if is_static else manifest.found.writable(settings_at(base, point, SPEC, 12))
    other = write_manifest(resolve(KedaSettings(), SPEC), SPEC, manifest.target)
    said = [manifest.diff(tuned, "a", "b"), *manifest.notes, repr(manifest.rule), repr(tuned), other]
    return "\n".join(said), manifest.with_settings(tuned)


@settings(max_examples=40)
@given(st.sampled_from([*TEXTS, PARALLELCLUSTER]), st.sampled_from(["block", "flow", "json"]), points)
def test_a_marker_in_every_unused_field_stays_in_the_edited_file(tmp_path, text, style, point):
    documents = [*(with_markers(each) for each in yaml.safe_load_all(text) if each), SECRET]
    text = yaml.safe_dump_all(documents, default_flow_style=style == "flow", width=10**6)
    text = re.sub(r"(?m)(: \d+)$", rf"\1  # {MARKER}", text)
    (path := tmp_path / "in.yaml").write_text(json.dumps({"items": documents}) if style == "json" else text)
    said, edited = all_that_is_said(path, point)
    assert MARKER not in said and MARKER in edited


@given(points)
def test_a_marker_on_every_line_of_a_slurm_conf_stays_in_the_edited_file(tmp_path, point):
    text = re.sub(r"(?m)^(\w+=\S+)", rf"\1 StoragePass={MARKER}", CONF).replace("half an hour", MARKER)
    (path := tmp_path / "slurm.conf").write_text(text)
    said, edited = all_that_is_said(path, point)
    assert MARKER not in said and edited.count(MARKER) == text.count(MARKER)


@pytest.mark.parametrize(
    "field", ["minReplicaCount: 20", "value: '10'", "type: rabbitmq", "mode: QueueLength", "kind: Secret"]
)
def test_an_error_shows_no_field_that_is_nested_by_mistake(tmp_path, field):
    nested = f"{field.partition(':')[0]}: {{password: {MARKER}}}"
    (path := tmp_path / "in.yaml").write_text((CASES / "secret.yaml").read_text().replace(field, nested))
    with pytest.raises(GpusimError, match="is a mapping") as error:
        read_manifest(path)
    assert MARKER not in str(error.value)


def test_a_key_that_stands_twice_is_refused(tmp_path):
    (path := tmp_path / "in.yaml").write_text((CASES / "secret.yaml").read_text() + "      host: other\n")
    with pytest.raises(GpusimError, match="'host' twice"):
        read_manifest(path)


@pytest.mark.parametrize(
    ("name", "text", "keys"),
    [
        ("keda.yaml", (CASES / "secret.yaml").read_text(), ("workload=poisson", "workload.days=0.02")),
        ("slurm.conf", f"StoragePass={MARKER}\n{CONF}", ("env=batch", "workload.days=0.4")),
    ],
    ids=["keda", "slurm"],
)
def test_a_run_holds_a_password_only_in_a_private_copy(cli, name, text, keys):
    Path(name).write_text(text)
    Path(name).chmod(0o640)
    result = cli("tune", *keys, *SMALL, f"current={name}", f"policies=[{Path(name).stem}]", "out=run")
    holders = {path.name: path.stat().st_mode & 0o777 for path in Path("run").iterdir() if MARKER in path.read_text()}
    assert result.code == 0 and MARKER not in result.out + result.err
    assert set(holders.values()) == {0o600} and name in holders
    assert {Path(each).stem for each in holders.keys() - {name}} in ({"rollback"}, {"current"})


@pytest.mark.parametrize(
    ("folder", "file", "copy"), [(0o755, 0o644, 0o644), (0o700, 0o644, 0o600), (0o755, 0o400, 0o400)]
)
def test_a_copy_is_public_only_if_everyone_could_read_the_original(folder, file, copy):
    with tempfile.TemporaryDirectory() as name:  # Unlike tmp_path, it lies in no private folder.
        (path := Path(name, "in.yaml")).touch()
        path.chmod(file)
        path.parent.chmod(folder)
        assert mode_for_copy(path) == copy
