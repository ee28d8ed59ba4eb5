"""Where the tests' references lie: OLMo-core's oracle in the checkout, and public data beside it."""

import os
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
ORACLE = TESTS / "fixtures" / "olmo3-tiny"
READERS = Path(os.environ.get("MIDTRAIN_READERS", TESTS.parent / ".readers"))

# Other people's corpora and benchmarks, which we may not ship. docs/results.md lists the files.
DATA = Path(os.environ.get("MIDTRAIN_DATA", TESTS.parents[1] / "shared" / "data")).absolute()
NO_DATA = "needs the public data of docs/results.md, in the folder that MIDTRAIN_DATA names"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason=NO_DATA)
