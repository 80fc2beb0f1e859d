import tomllib
from pathlib import Path

import gpusim

ROOT = Path(__file__).parents[1]


def test_every_package_is_shipped():
    """Mapping conf/ into the package rules out automatic discovery, so the list is kept by hand."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = [".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "gpusim").rglob("__init__.py")]
    assert sorted(listed) == sorted([*found, "gpusim.conf"])


def test_every_public_name_loads():
    assert [getattr(gpusim, name).__name__ for name in gpusim.__all__] == gpusim.__all__
