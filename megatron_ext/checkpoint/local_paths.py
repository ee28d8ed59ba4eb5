"""Keeping this machine's paths out of what is published with a model."""

import re
from typing import Any

# A word that starts as a path does. A URL, a hub id and "MIT/Apache-2.0" do not.
LOCAL_PATH = re.compile(r"""(?<![^\s(\[='"])(?:file://|~[\w.-]*|\.\.?)?(?:/+[^\s/]+)*/(?P<name>[^\s/]+)/?""")


def without_local_paths(value: Any) -> Any:
    """With each path in a record's texts cut to its last part. A server, for one, names its model by its folder."""
    if isinstance(value, dict):
        return {key: without_local_paths(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [without_local_paths(inner) for inner in value]
    return LOCAL_PATH.sub(r"\g<name>", value) if isinstance(value, str) else value
