"""The packages that the checks need, by pyproject.toml, and which of them a machine lacks."""

import os
import sysconfig
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
UNUSED = {"datasets", "evaluate", "lm-eval", "math-verify", "nltk", "py3langid"}
"""The large dependencies that only tasks, verifiers and language filters import. No check has those."""

Host = dict[str, str | None]
"""A machine's packages, each with its version if that is known."""


def requirements() -> list[Requirement]:
    stated = map(Requirement, tomllib.loads(PYPROJECT.read_text())["project"]["dependencies"])
    return [requirement for requirement in stated if canonicalize_name(requirement.name) not in UNUSED]


def read_host(path: Path) -> Host:
    """Reads the output of `pip list --format freeze`, in which versions may be left out."""
    lines = [line.partition("#")[0].strip().partition("==") for line in path.read_text().splitlines()]
    return {canonicalize_name(name): version or None for name, _, version in lines if name}


def missing_from(host: Host) -> list[str]:
    """Returns the packages that the host lacks or has in a version that is ruled out, with all that those need."""
    missing = set()
    pending = requirements()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        is_there = name in host and (not host[name] or requirement.specifier.contains(host[name], prereleases=True))
        if is_there or name in missing:
            continue
        missing.add(name)
        for needed in map(Requirement, metadata.requires(name) or ()):
            if not needed.marker or any(
                needed.marker.evaluate({"extra": extra}) for extra in ("", *requirement.extras)
            ):
                pending.append(needed)
    return sorted(missing)


def versions() -> dict:
    """Returns the version of each dependency here, and the requirements that those do not meet."""
    installed = {}
    unmet = []
    for requirement in requirements():
        try:
            version = installed[requirement.name] = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            version = None
        if not version or not requirement.specifier.contains(version, prereleases=True):
            unmet.append(str(requirement))
    return {"versions": installed, "unmet_requirements": unmet}


def use_torchs_cuda_libraries() -> None:
    """Lets Transformer Engine, in the processes that this one starts, find the CUDA libraries of torch's wheels."""
    nvidia = Path(sysconfig.get_path("purelib")) / "nvidia"
    folders = [nvidia / "cu13/lib", nvidia / "cudnn/lib", os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(str(folder) for folder in folders if folder)
