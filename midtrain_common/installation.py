"""The packages that make up midtrain, and where they are installed."""

from importlib.util import find_spec
from pathlib import Path

OWN_PACKAGES = ("midtrain", "slurm", "evals", "megatron_ext", "data_prep", "recipes", "midtrain_common")
ROOT = Path(__file__).resolve().parents[1]


def misplaced_package() -> str | None:
    """Returns a message if one of our packages would not be imported from this installation, else None.

    Their names are plain, and other projects use them too: OpenAI's `evals`, for one.
    """
    for package in OWN_PACKAGES:
        spec = find_spec(package)
        if spec is None or spec.origin is None:
            return f"midtrain's package '{package}' is missing from {ROOT}. Install midtrain again."
        if Path(spec.origin).resolve().parent != ROOT / package:
            return (
                f"{spec.origin} hides midtrain's package '{package}'. "
                "Take its folder off PYTHONPATH, or install midtrain in an environment of its own."
            )
    return None
