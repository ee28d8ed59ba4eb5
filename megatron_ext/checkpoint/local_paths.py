"""Keeping this machine's paths out of what is published with a model."""

import re
from typing import Any

# Matches a word that starts like a path. A URL, a hub id and "MIT/Apache-2.0" do not.
LOCAL_PATH = re.compile(r"""(?<![^\s(\[='"])(?:file://|~[\w.-]*|\.\.?)?(?:/+[^\s/]+)*/(?P<name>[^\s/]+)/?""")


def without_local_paths(value: Any) -> Any:
    """Returns a JSON value with each local path in its strings cut to the last component.

    Paths get in through what the user writes: an inference server, for example, names its model by its folder.
    """
    if isinstance(value, dict):
        return {key: without_local_paths(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [without_local_paths(child) for child in value]
    return LOCAL_PATH.sub(r"\g<name>", value) if isinstance(value, str) else value
