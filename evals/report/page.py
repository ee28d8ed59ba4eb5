"""Filling the template in."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from evals.report import charts, words
from midtrain_common.files import Json
from recipes.schema.units import short_count


def render(content: Json) -> str:
    environment = Environment(
        loader=PackageLoader("evals.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": words.number, "short": short_count, "commas": "{:,}".format}
    scores = {model: words.figures_of(results) for model, results in content["models"].items()}
    held_out = {model: results["heldout_loss"] for model, results in content["models"].items()}
    return environment.get_template("report.html").render(
        **content, scores=scores, held_out=held_out, charts=charts, words=words
    )
