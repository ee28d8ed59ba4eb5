"""Rendering the report's page from `ReportData` and the Jinja templates."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from evals.report import charts, words
from evals.report.data import ReportData
from evals.report.score_tables import score_columns, score_plots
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
    return environment.get_template("report.html").render(
        report=report,
        score_rows={model: score_columns(scores) for model, scores in report.models.items()},
        held_out_rows={model: scores["heldout_loss"] for model, scores in report.models.items()},
        score_plots=score_plots(report.models),
        charts=charts,
        words=words,
    )


def render(content: dict) -> str:  # TEMPORARY: use render_report.
    from types import SimpleNamespace

    from data_prep.shards.manifest import Manifest
    from evals.report.data import LineageRow, SourceSummary, TrainingCurves
    from evals.stats.records import GuardCheck, ProbeResult, Proposal, SavedDecisions, Verdict

    guards: dict = {}
    for check in content["guards"]:
        guards.setdefault(check["stage"], []).append(GuardCheck(**check))
    decisions = SavedDecisions(
        {name: {k: Verdict(**v) for k, v in arms.items()} for name, arms in content["verdicts"].items()},
        {name: Proposal(**fit) for name, fit in content["fits"].items()},
        {name: {k: ProbeResult(**v) for k, v in file["models"].items()} for name, file in content["probes"].items()},
        guards,
    )
    sources = {k: SourceSummary(Manifest(**v), SimpleNamespace(**v)) for k, v in content["sources"].items()}  # type: ignore[arg-type]
    lineage = [LineageRow(r["name"], r["kind"], r["from"], r["tokens"], r["state"]) for r in content["lineage"]]
    curves = {name: TrainingCurves(**run) for name, run in content["curves"].items()}
    same = {key: content[key] for key in ("title", "remarks", "waiting", "models", "exposure")}
    return render_report(ReportData(decisions=decisions, curves=curves, sources=sources, lineage=lineage, **same))
