"""Rendering the report's page from `ReportData` and the Jinja templates."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from evals.report import charts, rl_results, run_charts, words
from evals.report.data import ReportData
from evals.report.score_tables import score_columns, score_plots
from evals.report.signal_tables import signal_tables
from megatron_ext.checkpoint.local_paths import without_credentials
from recipes.schema.units import short_count


def render_report(report: ReportData) -> str:
    """Returns the whole page as HTML."""
    environment = Environment(
        loader=PackageLoader("evals.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": words.number, "short": short_count, "commas": "{:,}".format}
    environment.filters["without_credentials"] = without_credentials
    return environment.get_template("report.html").render(
        report=report,
        score_rows={model: score_columns(scores) for model, scores in report.models.items()},
        held_out_rows={model: scores["heldout_loss"] for model, scores in report.models.items()},
        score_plots=score_plots(report.models),
        signal_tables=signal_tables(report.signals),
        charts=charts,
        rl_results=rl_results,
        run_charts=run_charts,
        words=words,
    )
