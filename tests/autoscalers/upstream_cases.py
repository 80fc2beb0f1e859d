"""These manifests are whole and valid, so that the real programs can judge what gpusim makes of them."""

from pathlib import Path

from gpusim.autoscalers.catalogue import resolve, settings_at
from gpusim.autoscalers.reading import read_manifest
from gpusim.autoscalers.spaces import DIMENSIONS
from gpusim.settings.rules import QueueSettings, StaticSettings

TEXTS = {path.stem: path.read_text() for path in sorted((Path(__file__).parents[1] / "data" / "upstream").iterdir())}


def read(folder, text, *signals, has_tokens=False):
    (path := folder / "in.yaml").write_bytes(text.encode())
    return read_manifest(str(path), signals, has_tokens)


def random_point(rng):
    """Return a point of the unit cube. A third of its coordinates lie on a face, as those of a search do."""
    return [min(1, max(0, rng.uniform(-0.25, 1.25))) for _ in range(DIMENSIONS)]


def tuned(manifest, spec, point):
    """Return the settings that a search would try at this point."""
    base = resolve(manifest.found.rule, spec)
    if isinstance(base, StaticSettings | QueueSettings):
        return StaticSettings(gpus=1 + round(40 * point[0])) if isinstance(base, StaticSettings) else base
    return resolve(manifest.found.writable(settings_at(base, point, spec, 12)), spec)


def places(node, path=()):
    """Yield the path, the holder and the key of every value in a document."""
    for key, child in list(node.items() if isinstance(node, dict) else enumerate(node)):
        yield (*path, key), node, key
        if isinstance(child, dict | list):
            yield from places(child, (*path, key))
