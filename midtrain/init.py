"""`init`: the starter recipe, written for the user's own files."""

import io
import json
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.scalarstring import DoubleQuotedScalarString as Quoted

from data_prep import builtin
from data_prep.inputs import InputFile, find_inputs
from data_prep.readers import read_records
from midtrain.console import say
from recipes.errors import MidtrainError, about, suggest
from recipes.loader import SHIPPED, parse_recipe
from recipes.reference import json_schema
from recipes.storage import Json, write_bytes
from recipes.units import parse_count

SCHEMA = "midtrain.schema.json"
PAIRS = (
    ("question", "answer"),
    ("problem", "solution"),
    ("prompt", "response"),
    ("prompt", "completion"),
    ("instruction", "output"),
)
# Low on purpose, so that the budget which they give fits in one epoch.
TOKENS_TO_A_BYTE = {"plain": 0.15, "compressed": 0.4}
SMALLEST_RUN = 100
"""Steps."""


def how_to_read(file: InputFile) -> Json:
    if not (records := list(islice(read_records(file), 1))):
        raise MidtrainError(f"{file.url} holds no documents.")
    fields = {name.lower(): value for name, value in records[0].fields().items()}
    if plain := next((name for name in ("text", "content", "code") if isinstance(fields.get(name), str)), None):
        return {} if plain == "text" else {"text": Quoted(f"{{{plain}}}")}
    if chat := next((name for name in ("messages", "conversations") if name in fields), None):
        return {"steps": [{"flatten_chat": {"messages": chat}}]}
    pair = next(
        (pair for pair in PAIRS if set(pair) <= fields.keys() and not fields.keys() & {"choices", "options", "input"}),
        None,
    )
    if not pair:
        say(f"Note: {file.url} has the fields {', '.join(fields)}. Check the 'text' that the recipe makes of them.")
    names = pair or [name for name, value in fields.items() if isinstance(value, str) and name != "id"] or list(fields)
    return {"text": Quoted("\n".join(f"{{{name}}}" for name in names))}


def rough_tokens(file: InputFile) -> float:
    if file.url.startswith(builtin.PREFIX):
        return TOKENS_TO_A_BYTE["plain"] * sum(len(one["text"]) for one in builtin.documents(file.url))
    return file.size * TOKENS_TO_A_BYTE["compressed" if file.compression else "plain"]


def own_sources(arguments: Sequence[str], shipped: Json) -> tuple[Json, dict[str, float]]:
    """The sources, and roughly how many tokens each bucket has."""
    kinds, tokens = {one["bucket"]: one for one in shipped.values()}, dict[str, float]()
    sources: Json = {}
    for argument in arguments:
        bucket, equals, pattern = argument.partition("=")
        if not equals or (bucket := bucket.strip().lower()) not in kinds:
            raise MidtrainError(f"'{argument}': write KIND=FILES, in quotes if it has a *. {suggest(bucket, kinds)}")
        with about(bucket):
            files = find_inputs([pattern := str(Path(pattern).expanduser()) if pattern.startswith("~") else pattern])
            flags = {key: value for key, value in kinds[bucket].items() if key not in ("files", "steps", "text")}
            source = CommentedMap({"files": Quoted(pattern), **flags, **how_to_read(files[0])})
        source.fa.set_flow_style()
        sources[f"{bucket}{1 + sum(one['bucket'] == bucket for one in sources.values())}"] = source
        tokens[bucket] = tokens.get(bucket, 0) + sum(map(rough_tokens, files))
    if "anchor" not in tokens:
        raise MidtrainError("Give anchor=FILES too: general text, which keeps the model from forgetting.")
    return sources, tokens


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
    sources, tokens = own_sources(arguments, recipe["sources"])
    recipe["base"] = base
    recipe["sources"].clear()
    recipe["sources"].update(sources)
    for name in recipe["evals"].keys() - {"general", *tokens}:
        del recipe["evals"][name]
    fit_budget(recipe, tokens)
    yaml.dump(recipe, text)
    parse_recipe(YAML(typ="safe").load(text.getvalue()), expand=False)
    write_bytes(out.with_name(SCHEMA), json.dumps(json_schema(), indent=1).encode())
    write_bytes(out, f"# yaml-language-server: $schema={SCHEMA}\n{text.getvalue()}".encode())
    say(f"Wrote {out}, and {SCHEMA} for your editor. Read it, and then: midtrain run {out} --rehearse")
