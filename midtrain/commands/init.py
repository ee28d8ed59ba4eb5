"""`init`: the starter recipe, written for the user's own files."""

import io
import json
from collections.abc import Sequence
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.scalarstring import DoubleQuotedScalarString as Quoted

from data_prep.read import builtin
from data_prep.read.inputs import InputFile, find_inputs
from midtrain.commands.init_text import readings_of
from midtrain.console import echo
from midtrain_common.errors import MidtrainError, error_context, suggest
from midtrain_common.files import Json, write_bytes
from recipes.loading.loader import SHIPPED, parse_recipe
from recipes.reference import json_schema
from recipes.schema.units import parse_count

SCHEMA = "midtrain.schema.json"
# Low on purpose, so that the budget which they give fits in one epoch.
TOKENS_TO_A_BYTE = {"plain": 0.15, "compressed": 0.4}
SMALLEST_RUN = 100
"""Steps."""


def rough_tokens(file: InputFile) -> float:
    if file.url.startswith(builtin.PREFIX):
        return TOKENS_TO_A_BYTE["plain"] * sum(len(one["text"]) for one in builtin.documents(file.url))
    return file.size * TOKENS_TO_A_BYTE["compressed" if file.compression else "plain"]


def own_sources(arguments: Sequence[str], shipped: Json) -> tuple[Json, dict[str, float], list[str]]:
    """The sources, roughly how many tokens each bucket has, and what the user should check."""
    kinds, tokens = {one["bucket"]: one for one in shipped.values()}, dict[str, float]()
    sources: Json = {}
    remarks: list[str] = []
    for argument in arguments:
        bucket, equals, pattern = argument.partition("=")
        if not equals or (bucket := bucket.strip().lower()) not in kinds:
            raise MidtrainError(f"'{argument}': write KIND=FILES, in quotes if it has a *. {suggest(bucket, kinds)}")
        with error_context(bucket):
            files = find_inputs([pattern := str(Path(pattern).expanduser()) if pattern.startswith("~") else pattern])
            readings = readings_of(files)
        flags = {key: value for key, value in kinds[bucket].items() if key not in ("files", "steps", "text")}
        if len(readings) > 1:
            remarks.append(f"the files of '{pattern}' differ in their fields, so they make {len(readings)} sources.")
        for reading in readings:
            own_files = Quoted(pattern) if len(readings) == 1 else [Quoted(file.url) for file in reading.files]
            name = f"{bucket}{1 + sum(one['bucket'] == bucket for one in sources.values())}"
            sources[name] = CommentedMap({"files": own_files, **flags, **reading.settings})
            sources[name].fa.set_flow_style()
            remarks += [f"{name}: {remark}" for remark in reading.remarks]
        tokens[bucket] = tokens.get(bucket, 0) + sum(map(rough_tokens, files))
    if "anchor" not in tokens:
        raise MidtrainError("Give anchor=FILES too: general text, which keeps the model from forgetting.")
    return sources, tokens, remarks


def fit_budget(recipe: Json, tokens: dict[str, float]) -> None:
    """Keeps the shares of the kinds that are there, and as many tokens as one epoch of the scarcest allows."""
    stage, train = recipe["stages"]["anneal"], recipe["train"]
    for point in stage["mix"].values():
        for bucket in point.keys() - tokens.keys():
            del point[bucket]
    peaks = {name: max(point[name] / sum(point.values()) for point in stage["mix"].values()) for name in tokens}
    budget = min(parse_count(stage["tokens"]), *(tokens[name] / peak for name, peak in peaks.items()))
    if budget < SMALLEST_RUN * parse_count(train["batch_tokens"]):
        train["seq_len"] = 512
        train["batch_tokens"] = 4096 << max(int(budget / SMALLEST_RUN / 4096).bit_length() - 1, 0)
        recipe["slurm"]["nodes"] = 1
    stage["tokens"] = max(int(float(f"{budget:.2g}")), 2 * parse_count(train["batch_tokens"]))


def init(arguments: Sequence[str], base: str, out: Path) -> None:
    if out.exists():
        raise MidtrainError(f"--out: {out} exists already. Choose a new file.")
    yaml, text = YAML(), io.StringIO()
    yaml.width, yaml.preserve_quotes = 4096, True
    recipe = yaml.load(SHIPPED / "starter.yaml")
    sources, tokens, remarks = own_sources(arguments, recipe["sources"])
    recipe["base"] = base
    recipe["sources"].clear()
    recipe["sources"].update(sources)
    for name in recipe["evals"].keys() - {"general", *tokens}:
        del recipe["evals"][name]
    fit_budget(recipe, tokens)
    yaml.dump(recipe, text)
    parse_recipe(YAML(typ="safe").load(text.getvalue()), expand=False)
    write_bytes(out.with_name(SCHEMA), json.dumps(json_schema(), indent=1).encode())
    notes = [f"Note: {' '.join(remark.split())}" for remark in remarks]
    comments = "".join(f"# {line}\n" for line in (f"yaml-language-server: $schema={SCHEMA}", *notes))
    write_bytes(out, (comments + text.getvalue()).encode(errors="backslashreplace"))
    for note in notes:
        echo(note)
    echo(f"Wrote {out}, and {SCHEMA} for your editor. Read it, and then: midtrain run {out} --rehearse")
