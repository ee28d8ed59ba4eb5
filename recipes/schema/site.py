"""The keys of a site file that are not about Slurm: where downloads are kept and come from, and whom to notify."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from recipes.schema.base import ConfigModel, Location, as_list
from recipes.schema.training import parse_switch
from recipes.schema.units import Seconds

DOWNLOADS_VARIABLE = "MIDTRAIN_DOWNLOADS"
MIRRORS_VARIABLE = "MIDTRAIN_MIRRORS"


def check_prefix(prefix: str) -> str:
    if "://" not in prefix or "=" in prefix or prefix.split() != [prefix]:
        raise ValueError("give the start of a URL, such as https://host/folder or file:///folder, with no space or '='")
    return prefix


def check_absolute(folder: str) -> str:
    if not Path(folder).is_absolute():
        raise ValueError("give an absolute path, since commands run in many folders")
    return folder


UrlPrefix = Annotated[str, AfterValidator(check_prefix)]


class SiteDownloads(ConfigModel):
    """A site's settings for downloads. They apply to every command, and not only to `submit`."""

    downloads: Annotated[Location, AfterValidator(check_absolute)] | None = None
    """The folder that holds what `midtrain fetch` downloads, for all workdirs. `MIDTRAIN_DOWNLOADS` overrides it.
    Default: `~/.cache/midtrain`."""
    mirrors: dict[UrlPrefix, UrlPrefix] = {}
    """For the start of a URL, what is read in its place. `MIDTRAIN_MIRRORS` overrides it."""

    def variables(self) -> dict[str, str]:
        """The settings that are given, as the variables which downloads read."""
        mirrors = " ".join(f"{prefix}={mirror}" for prefix, mirror in self.mirrors.items())
        values = {DOWNLOADS_VARIABLE: self.downloads, MIRRORS_VARIABLE: mirrors}
        return {name: value for name, value in values.items() if value}


EventKind = Literal["finished", "failed", "diverged", "guard_broken", "gate_failed"]


class Notify(ConfigModel):
    """A command of the user's that is told of events in a run."""

    SHORTHAND_KEY = "run"

    run: Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
    """A line for bash. It gets the event as JSON on its standard input, and in the variables `MIDTRAIN_EVENT`,
    `MIDTRAIN_STAGE`, `MIDTRAIN_MESSAGE` and `MIDTRAIN_WORKDIR`. Bash expands any `${VAR}` in it, when it runs."""
    events: Annotated[list[EventKind], BeforeValidator(as_list), Field(min_length=1)] = list(get_args(EventKind))
    """The events that the command is told of."""
    timeout: Annotated[Seconds, Field(gt=0)] = 30
    """The time that the command may take for one event. After it, the command is killed and the run goes on."""


NotifyOrOff = Annotated[Notify | None, BeforeValidator(parse_switch)]


class SiteNotify(ConfigModel):
    """The `notify` key of a site file."""

    notify: NotifyOrOff = None
    """The command to tell of events, for recipes that have no `notify` of their own."""
