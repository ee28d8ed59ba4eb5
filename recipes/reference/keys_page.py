"""docs/keys.md: a table row for every key, with its type, default and meaning, from the recipe's JSON Schema."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic.json_schema import models_json_schema

from midtrain_common.files import Json
from recipes.reference.input_schema import InputSchemaGenerator, RecipeFile
from recipes.schema.base import TYPE_NAME, ConfigModel
from recipes.schema.dpo import DpoStage
from recipes.schema.evals import Capability
from recipes.schema.published import PublishedStage
from recipes.schema.rlvr import RlvrStage
from recipes.schema.slurm import Slurm
from recipes.schema.sources import Source
from recipes.schema.stages import ExperimentStage, PickStage, SftStage, SoupStage, SweepStage, TrainStage
from recipes.schema.steps.prompts import Prompt
from recipes.schema.steps.source_steps import STEPS
from recipes.schema.training import StageConfig, TrainConfig


@dataclass(frozen=True)
class Table:
    """A section of the recipe that has a heading of its own. Other sections' keys follow their parent's row."""

    section: type[ConfigModel]
    heading: str
    type_name: str
    """What the Type column calls such a section."""
    introduction: str


TABLES = (
    Table(RecipeFile, "The top level", "recipe", "These keys are not indented."),
    Table(Source, "A source", "source", "These keys go under `sources.NAME`."),
    Table(TrainConfig, "`train`", "training settings", "These keys go under `train`, or in a stage that trains."),
    Table(TrainStage, "A training stage", "training stage", "These keys go under `stages.NAME`."),
    Table(SoupStage, "A soup", "soup", "These keys go under `stages.NAME`."),
    Table(PickStage, "A pick", "pick", "These keys go under `stages.NAME`."),
    Table(
        ExperimentStage,
        "An experiment",
        "experiment",
        "These keys go under `stages.NAME`, with exactly one of `microanneal`, `integration` and `fit_mix`.",
    ),
    Table(SweepStage, "A sweep", "sweep", "These keys go under `stages.NAME`."),
    Table(
        PublishedStage,
        "A published run",
        "published run",
        "These keys go under `stages.NAME`. `tokens` and `lr` are those of the whole run.",
    ),
    Table(
        SftStage,
        "An SFT probe",
        "SFT probe",
        "These keys go under `stages.NAME`. An SFT probe does not inherit `lr`, `short_context` or `instance_filter` "
        "from `train`. Unless it sets them itself, it has a warmup of 10%, fresh Adam moments, no `skip_step`, "
        "`packing: best_fit`, `mask_documents` and `mask_prompts`.",
    ),
    Table(
        DpoStage,
        "A DPO probe",
        "DPO probe",
        "These keys go under `stages.NAME`. A [DPO probe](dpo.md) has an SFT probe's defaults, and also "
        "`lr.peak: 5e-7` and no weight decay. It does not inherit `tasks_every`, and takes no `batch_tokens` or "
        "`z_loss`.",
    ),
    Table(
        RlvrStage,
        "An RLVR probe",
        "RLVR probe",
        "These keys go under `stages.NAME`. An RLVR probe has no `tokens` or `batch_tokens`, and does not inherit `lr` "
        "or any interval from `train`. Unless it sets them itself, it has a constant rate of 1e-6 and no weight decay.",
    ),
    Table(Capability, "An entry of `evals`", "capability", "These keys go under `evals.NAME`."),
    Table(
        Slurm,
        "`slurm`, and a site file",
        "Slurm settings",
        "These keys go under `slurm` or `stages.NAME.slurm`, or at the top of a site file.",
    ),
    Table(Prompt, "A prompt's file", "prompt", "These keys go in the YAML file that a `generate` step's `file` names."),
)
STEPS_HEADING = "A source's steps"
HEADER = ("| Key | Type | Default | Meaning |", "|---|---|---|---|")
INTRODUCTION = """\
# Keys

Every key of a [recipe](recipes.md). `make docs` writes this page from the schema. A `required` key of a section is
required only if that section is given. Where a type says "one or more", a single item needs no brackets. A relative
path starts at the current folder, except in `extends`.

| Type | Is written |
|---|---|
| count | `4096`, or with a suffix: `K`, `M`, `B` and `T` are powers of ten, and `Ki` and `Mi` powers of two |
| share | `0.2` or `20%` |
| percentage | `20%` |
| span | As tokens (`4Mi`), as optimizer steps (`200 steps`), or as a share of the stage (`5%`) |
| duration | `90s`, `30min` or `2h` |
| Slurm time | As sbatch's `--time` takes it: `04:00:00`, `2-00:00:00` |
| template | In double quotes, with the names of a record's fields in braces: `"{question}\\n{answer}"` |
| mix | As weights by source or bucket, `{web: 7, math: 3}`, or as [weights at points](mixture.md) along the stage |
| section | As a mapping, whose keys are in the rows that follow |
"""
BOUND_SIGNS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
# These bounds are part of what the type's name means.
IMPLIED_BOUNDS = {("minimum", 0), ("maximum", 1)}


class KeysPage:
    """Renders the page. Throughout, a `schema` is the JSON Schema of one value."""

    def __init__(self) -> None:
        sections = [*(table.section for table in TABLES), *STEPS.values()]
        references, document = models_json_schema(
            [(section, "validation") for section in sections], schema_generator=InputSchemaGenerator
        )
        self.definitions = {f"#/$defs/{name}": definition for name, definition in document["$defs"].items()}
        self.refs = {section: references[section, "validation"]["$ref"] for section in sections}
        self.tables = {self.refs[table.section]: table for table in TABLES}

    def render(self) -> str:
        lines = [INTRODUCTION.rstrip()]
        for table in TABLES:
            introduction = table.introduction
            inherited_keys = []
            if issubclass(table.section, StageConfig):
                introduction += " The stage also takes every key of [`train`](#train)."
                inherited_keys = TrainConfig.recipe_keys()
            lines += ["", f"## {table.heading}", "", introduction, "", *HEADER]
            lines += self.rows(self.refs[table.section], "", inherited_keys, {})
        introduction = "A source's `steps` lists them as `- name` or `- name: {key: value}`. See [Steps](steps.md)."
        lines += ["", f"## {STEPS_HEADING}", "", introduction, "", *HEADER]
        for name, config in STEPS.items():
            description = self.definitions[self.refs[config]].get("description", "")
            lines.append(row(name, "step", "not run", description))
            lines += self.rows(self.refs[config], f"{name}.", [], {})
        return "\n".join(lines) + "\n"

    def rows(self, ref: str, prefix: str, skipped_keys: list[str], listed: dict[str, str]) -> Iterator[str]:
        """Yields the rows of the section `ref`, each followed by the rows of the sections nested in it.

        `listed` has, by `$ref`, the key under which this table has already listed a nested section.
        """
        definition = self.definitions[ref]
        for name, schema in definition["properties"].items():
            if name in skipped_keys:
                continue
            key = prefix + name
            # Pydantic leaves out a field's description if its section has the same one.
            section = self.definitions.get(schema.get("$ref"), {})
            description = schema.get("description") or section.get("description", "")
            meaning, _, computed_default = description.partition(" Default: ")
            if name in definition.get("required", ()):
                default = "required"
            else:
                default = computed_default.removesuffix(".") or self.default_of(schema)
            yield row(key, self.type_of(schema, listed), default, meaning)
            for nested_ref in dict.fromkeys(section_refs(schema)):
                if nested_ref not in self.tables and nested_ref not in listed:
                    listed[nested_ref] = key
                    yield from self.rows(nested_ref, f"{key}.", [], listed)

    def default_of(self, schema: Json) -> str:
        if "default" in schema:
            return f"`{json.dumps(schema['default'], ensure_ascii=False)}`"
        return "its keys' defaults" if "$ref" in schema else "not set"

    def type_of(self, schema: Json, listed: dict[str, str]) -> str:
        """Returns the schema's type in words, with its choices and bounds."""
        if "$ref" in schema:
            return self.section_type(schema["$ref"], listed)
        if schema.get(TYPE_NAME) == "source step":
            return link("step", STEPS_HEADING)
        if TYPE_NAME in schema:
            return schema[TYPE_NAME] + bounds_of(schema)
        if "anyOf" in schema:
            return self.union_type(schema, listed)
        if "enum" in schema or "const" in schema:
            return " or ".join(f"`{choice}`" for choice in schema.get("enum", [schema.get("const")]))
        if "prefixItems" in schema:
            item_types = dict.fromkeys(self.type_of(item, listed) for item in schema["prefixItems"])
            return f"list of {len(schema['prefixItems'])}: {', '.join(item_types)}"
        if "items" in schema:
            return f"list of: {self.type_of(schema['items'], listed)}"
        if isinstance(schema.get("additionalProperties"), dict):
            return f"mapping of names to: {self.type_of(schema['additionalProperties'], listed)}"
        json_type = schema.get("type", "")
        return "mapping" if json_type == "object" else json_type + bounds_of(schema)

    def union_type(self, schema: Json, listed: dict[str, str]) -> str:
        members = [member for member in schema["anyOf"] if member.get("type") != "null"]
        if len(members) == 2 and members[0].get("items") == members[1]:
            return f"one or more: {self.type_of(members[1], listed)}"
        return " or ".join(self.type_of(member, listed) for member in members) + bounds_of(schema)

    def section_type(self, ref: str, listed: dict[str, str]) -> str:
        if table := self.tables.get(ref):
            return link(table.type_name, table.heading)
        name = f"section like `{listed[ref]}`" if ref in listed else "section"
        if shorthand_key := self.definitions[ref].get("x-shorthand"):
            name += f", or just its `{shorthand_key}`"
        return name


def section_refs(schema: Json) -> Iterator[str]:
    """Yields the `$ref` of each section that the value may be, or may hold as list items or by name."""
    if "$ref" in schema:
        yield schema["$ref"]
    for child in (*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")):
        if isinstance(child, dict):
            yield from section_refs(child)


def bounds_of(schema: Json) -> str:
    """Returns a number's bounds as a suffix for its type, such as ` ≥ 0, < 1`."""
    bounds = {keyword: schema[keyword] for keyword in BOUND_SIGNS if keyword in schema}
    if TYPE_NAME in schema:
        bounds = {keyword: value for keyword, value in bounds.items() if (keyword, value) not in IMPLIED_BOUNDS}
    if "minimum" in bounds:
        # A count that must be at least 2 is also above 0.
        bounds.pop("exclusiveMinimum", None)
    unit = "s" if schema.get(TYPE_NAME) == "duration" else ""
    return ",".join(f" {BOUND_SIGNS[keyword]} {value:g}{unit}" for keyword, value in bounds.items())


def link(text: str, heading: str) -> str:
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{text}](#{anchor})"


def row(key: str, type_name: str, default: str, meaning: str) -> str:
    cells = [cell.replace("|", "\\|") for cell in (f"`{key}`", type_name, default, meaning)]
    return f"| {' | '.join(cells)} |"
