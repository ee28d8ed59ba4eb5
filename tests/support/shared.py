"""Data and oracles that lie beside the checkout, and are no part of it."""

from pathlib import Path

import pytest

SHARED = Path(__file__).parents[3] / "shared"
ORACLE = SHARED / "oracle" / "olmo3-tiny"
DATA = SHARED / "data"
needs_oracle = pytest.mark.skipif(not ORACLE.is_dir(), reason="../shared/oracle/olmo3-tiny is absent")
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="../shared/data is absent")
