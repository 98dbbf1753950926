import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def test_the_images_pins_meet_the_projects_requirements():
    """If this fails, run the command at the top of docker/requirements.txt."""
    lines = (ROOT / "docker/requirements.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, extras = settings["project"], settings["project"]["optional-dependencies"]
    needed = project["dependencies"] + extras["bench"] + extras["cuda13"]
    for requirement in map(Requirement, needed + settings["build-system"]["requires"]):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier
