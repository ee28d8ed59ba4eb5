"""The reference of the recipe's keys, from pydantic's JSON Schema: docs/keys.md, and a schema for editors."""

import json
import subprocess
import sys
from functools import cache

from midtrain_common.files import Json


def json_schema() -> Json:
    """Returns the JSON Schema with which an editor checks and completes a recipe."""
    return json.loads(json_schema_text())


@cache
def json_schema_text() -> str:
    """Returns that schema as JSON. A new process makes it, since field docstrings can be read only at import."""
    # -P keeps a stray recipes.py in the current folder from being imported.
    command = [sys.executable, "-P", "-m", "recipes.reference", "--json-schema"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
