"""`midtrain init`: writes the starter recipe, adapted to the user's own files."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from data_prep.read import builtin
from data_prep.read.inputs import InputFile, find_inputs
from midtrain.console import echo
from midtrain.source_guessing import guess_sources
from midtrain_common.errors import MidtrainError, error_context, suggest
from midtrain_common.files import Json, write_bytes
from recipes.loading.loader import SHIPPED, parse_recipe
from recipes.reference import json_schema_text
from recipes.schema.base import expand_home
from recipes.schema.units import parse_count

SCHEMA_FILE = "midtrain.schema.json"
# Low on purpose, so that the budget which they give fits in one epoch.
TOKENS_PER_BYTE = {"plain": 0.15, "compressed": 0.4}
MIN_STEPS = 100
"""With too few tokens for this many steps, the batch is made smaller."""
MIN_BATCH_TOKENS = 4096


@dataclass
class UserData:
    """What `init` has found in the user's files."""

    sources: Json = field(default_factory=dict)
    """The recipe's `sources` section."""
    bucket_tokens: dict[str, float] = field(default_factory=dict)
    """A low estimate of each bucket's tokens."""
    notes: list[str] = field(default_factory=list)
    """What the user should check."""

    def add(self, bucket: str, pattern: str, labels: Json) -> None:
        """Adds the files that match `pattern`, as sources with these `labels`, such as `bucket` and `reasoning`."""
        with error_context(bucket):
            files = find_inputs([pattern])
            guesses = guess_sources(files)
        if len(guesses) > 1:
            self.notes.append(f"the files of '{pattern}' differ in their fields, so they make {len(guesses)} sources.")
        for guess in guesses:
            paths = [DoubleQuotedScalarString(file.url) for file in guess.files]
            locations = paths if len(guesses) > 1 else DoubleQuotedScalarString(pattern)
            source = CommentedMap({"files": locations, **labels, **guess.settings})
            source.fa.set_flow_style()
            number = 1 + sum(earlier["bucket"] == bucket for earlier in self.sources.values())
            self.sources[f"{bucket}{number}"] = source
            self.notes += [f"{bucket}{number}: {note}" for note in guess.notes]
        self.bucket_tokens[bucket] = self.bucket_tokens.get(bucket, 0) + sum(map(estimate_tokens, files))


def estimate_tokens(file: InputFile) -> float:
    if file.url.startswith(builtin.PREFIX):
        return TOKENS_PER_BYTE["plain"] * sum(len(row["text"]) for row in builtin.documents(file.url))
    return file.size * TOKENS_PER_BYTE["compressed" if file.compression else "plain"]


def read_user_data(arguments: Sequence[str], starter_sources: Json) -> UserData:
    """Returns the sources for the `KIND=FILES` arguments. The kinds are the buckets of the starter recipe."""
    labels_by_bucket = {
        source["bucket"]: {key: value for key, value in source.items() if key not in ("files", "steps", "text")}
        for source in starter_sources.values()
    }
    data = UserData()
    for argument in arguments:
        kind, equals, pattern = argument.partition("=")
        bucket = kind.strip().lower()
        if not equals or bucket not in labels_by_bucket:
            raise MidtrainError(
                f"'{argument}': write KIND=FILES, in quotes if it has a *. {suggest(bucket, labels_by_bucket)}"
            )
        data.add(bucket, expand_home(pattern), labels_by_bucket[bucket])
    if "anchor" not in data.bucket_tokens:
        raise MidtrainError("Give anchor=FILES too: general text, which keeps the model from forgetting.")
    return data


def fit_budget(recipe: Json, bucket_tokens: dict[str, float]) -> None:
    """Changes the starter's anneal in place, to mix only these buckets and read none for more than one epoch."""
    stage = recipe["stages"]["anneal"]
    train = recipe["train"]
    points = list(stage["mix"].values())
    for weights in points:
        for bucket in weights.keys() - bucket_tokens.keys():
            del weights[bucket]
    budget: float = parse_count(stage["tokens"])
    for bucket, tokens in bucket_tokens.items():
        peak_share = max(weights[bucket] / sum(weights.values()) for weights in points)
        budget = min(budget, tokens / peak_share)
    if budget < MIN_STEPS * parse_count(train["batch_tokens"]):
        # The largest power of two that still gives MIN_STEPS steps.
        batch_tokens = MIN_BATCH_TOKENS
        while 2 * batch_tokens * MIN_STEPS <= budget:
            batch_tokens *= 2
        train["seq_len"] = 512
        train["batch_tokens"] = batch_tokens
        recipe["slurm"]["nodes"] = 1
    rounded_budget = int(float(f"{budget:.2g}"))
    stage["tokens"] = max(rounded_budget, 2 * parse_count(train["batch_tokens"]))


def init(arguments: Sequence[str], base: str, out: Path) -> None:
    """Writes the recipe `out`, and beside it the JSON Schema for the user's editor."""
    if out.exists():
        raise MidtrainError(f"--out: {out} exists already. Choose a new file.")
    # The round-trip loader keeps the starter's comments and layout.
    yaml = YAML()
    yaml.width = 4096
    yaml.preserve_quotes = True
    recipe = yaml.load(SHIPPED / "starter.yaml")
    data = read_user_data(arguments, recipe["sources"])
    recipe["base"] = base
    recipe["sources"].clear()
    recipe["sources"].update(data.sources)
    for name in recipe["evals"].keys() - {"general", *data.bucket_tokens}:
        del recipe["evals"][name]
    fit_budget(recipe, data.bucket_tokens)

    text = io.StringIO()
    yaml.dump(recipe, text)
    # Nothing is written unless the recipe loads.
    parse_recipe(YAML(typ="safe").load(text.getvalue()), expand=False)
    notes = [f"Note: {' '.join(note.split())}" for note in data.notes]
    comments = "".join(f"# {line}\n" for line in (f"yaml-language-server: $schema={SCHEMA_FILE}", *notes))
    write_bytes(out.with_name(SCHEMA_FILE), json_schema_text().encode())
    write_bytes(out, (comments + text.getvalue()).encode(errors="backslashreplace"))
    for note in notes:
        echo(note)
    echo(f"Wrote {out}, and {SCHEMA_FILE} for your editor. Read it, and then: midtrain run {out} --rehearse")
