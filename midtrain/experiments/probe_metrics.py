"""What DPO and RLVR runs measure themselves, as metrics that arms can be compared on."""

from pathlib import Path

from evals.stats.metric import Metric
from megatron_ext.curves.preferences import is_preferred, read_margins
from megatron_ext.rlvr.results import pass_rates, read_held_out, reward_area
from recipes.schema.dpo import ACCURACY, MARGIN
from recipes.schema.rlvr import AREA


def probe_metric(folder: Path, metric: str) -> Metric:
    """Returns one of the `TARGETS` of a finished run's probe. Its items are the held-out pairs or problems."""
    if metric == AREA:
        return Metric.mean_of([{"area": reward_area(folder)}], "area")
    if metric == ACCURACY:
        items = is_preferred(read_margins(folder))
    elif metric == MARGIN:
        items = read_margins(folder)
    else:
        items = pass_rates(read_held_out(folder, "after"))
    return Metric.mean_of([{"items": items}], metric)
