"""A rehearsal's data: a sample of what is there, and labelled, generated text for what is not."""

import json
import random
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from data_prep.parts.source_parts import inputs_of
from data_prep.read import builtin
from data_prep.read.inputs import find_inputs
from data_prep.read.readers import read_records
from data_prep.shards.indexed_dataset import Shard
from data_prep.tokenization.tokenizer import TRAINED_EOD, train_tokenizer
from evals.measures.probe_tasks import ADJECTIVES, NOUNS
from midtrain.commands.rehearsal.scale import Scale
from midtrain.workdir.offline import absence
from midtrain.workdir.workspace import Workspace
from midtrain_common.files import Json, write_bytes
from recipes.schema.evals import Capability, LossSet
from recipes.schema.generation import Generate
from recipes.schema.source_steps import AggregationTasks, Length, SourceStep, step_name
from recipes.schema.sources import Source
from recipes.schema.text_steps import Fim

SAMPLE_BYTES, FEWEST, MOST = 200_000, 8, 2000
ITEMS = 4
LABEL = "Generated stand-in for {}, not real data."
VERBS = ("finds", "keeps", "moves", "needs", "paints", "sells", "watches")


def generated(name: str, count: int, sentences: int, section: str = "") -> Iterator[Json]:
    chance = random.Random(section + name)

    def thing() -> str:
        return f"{chance.choice(ADJECTIVES)} {chance.choice(NOUNS)}"

    for number in range(count):
        text = " ".join(
            f"The {thing()} {chance.choice(VERBS)} a {thing()}."
            for _ in range(chance.randint(sentences, 3 * sentences))
        )
        yield {"id": f"stand-in-{number}", "prompt": f"[{LABEL.format(name)}]\n", "text": text, "answer": str(number)}


def sample_of(rows: Iterable[Json]) -> Iterator[Json]:
    size = 0
    for number, row in enumerate(islice(rows, MOST)):
        if number >= FEWEST and size > SAMPLE_BYTES:
            return
        size += len(str(row))
        yield row


class StandIns:
    def __init__(self, workspace: Workspace, folder: Path, scale: Scale) -> None:
        self.workspace, self.folder, self.scale = workspace, folder, scale
        self.replaced: dict[str, list[str]] = {}
        """By reason, what is not the real thing."""

    def _write(self, name: str, rows: Iterable[Json]) -> str:
        def as_text(value: object) -> str:
            return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)

        write_bytes(
            path := self.folder / f"{name}.jsonl",
            "".join(json.dumps(row, default=as_text) + "\n" for row in rows).encode(),
        )
        return str(path)

    def _note(self, reason: str, name: str) -> None:
        self.replaced.setdefault(reason, []).append(name)

    def _generated(self, section: str, name: str, reason: str, count: int = ITEMS, sentences: int = 2) -> str:
        """Each section of the recipe has a folder and texts of its own, since two sections may use one name."""
        self._note(f"Generated text stands in for {reason}", name)
        return self._write(f"{section}/generated-{name}", generated(name, count, sentences, section))

    def tokenizer(self) -> str:
        """A small one. A real vocabulary would be nearly all of the model."""
        steps = (step for source in self.workspace.recipe.sources.values() for step in source.steps)
        sentinels = sorted({token for step in steps if isinstance(step, Fim) for token in step.tokens})
        rows = chain(builtin.python_docs(), islice(builtin.math(), 500), generated("tokenizer", 50, 10))
        (folder := self.folder / "tokenizer").mkdir(parents=True)
        train_tokenizer((row["text"] for row in rows), 1024, TRAINED_EOD, folder, sentinels)
        return str(folder)

    def _step(self, step: SourceStep) -> Json:
        settings = step.model_dump(mode="json", exclude_unset=True)
        if isinstance(step, Length):
            # A sample may hold no document of the real lengths.
            settings = {"min": 1}
        if isinstance(step, AggregationTasks):
            settings["section"] = self.scale.length(step.section)
        settings |= {key: f"{settings[key]}s" for key in settings.keys() & {"time"}}
        return {step_name(step): settings}

    def _decoded(self, source: Source) -> Iterator[Json]:
        tokenizer = self.workspace.tokenizer
        for file in (file for file in inputs_of(source) if file.suffix == ".idx"):
            for tokens in Shard.open(Path(file.url).with_suffix("")).each_document():
                yield {"text": tokenizer.codec.decode([token for token in tokens.tolist() if token != tokenizer.eod])}

    def source(self, name: str, source: Source, written: Json) -> Json:
        kept = {key: value for key, value in written.items() if key != "indexed"} | {"max_epochs": 10**6}
        is_absent = absence(lambda: inputs_of(source)) or (source.indexed and absence(lambda: self.workspace.tokenizer))
        if is_absent or any(isinstance(step, Generate) for step in source.steps):
            reason = "sources that are not here" if is_absent else "sources that call a server"
            files = self._generated("sources", name, reason, 24, 15)
            texts = {"prompt": "{prompt}", "text": "{text}"} if source.prompt else {"text": "{prompt}{text}"}
            return kept | texts | {"files": files, "steps": [], "origin": LABEL.format(name), "synthetic": True}
        records = (record.fields() for file in inputs_of(source) for record in read_records(file))
        files = self._write(f"sample-{name}", sample_of(self._decoded(source) if source.indexed else records))
        return kept | {"files": files, "steps": list(map(self._step, source.steps))}

    def _texts(self, name: str, texts: LossSet) -> Json | str:
        if not texts.source and absence(lambda: find_inputs(texts.files)):
            return {"files": self._generated("evals", name, "benchmarks that are not here")}
        return texts.source or texts.model_dump(exclude_unset=True)

    def protected(self) -> list[Json]:
        return [
            {
                "name": one.name,
                "files": self._generated("data", f"decontaminate.{n}", "benchmarks that are not here"),
                "question": "{text}",
            }
            if absence(lambda: find_inputs(one.files))  # noqa: B023
            else one.model_dump(exclude_unset=True)
            for n, one in enumerate(self.workspace.recipe.data.decontaminate)
        ]

    def _task(self) -> str:
        rows = [row | {"choices": ["yes", "no"], "label": 0} for row in generated("tasks", ITEMS, 2)]
        task = {"task": "stand_in", "test_split": "test", "output_type": "multiple_choice", "doc_to_text": "{{text}}"}
        task |= {"doc_to_choice": "choices", "doc_to_target": "label", "dataset_path": "json"}
        files = {"dataset_kwargs": {"data_files": {"test": self._write("generated-task", rows)}}}
        write_bytes(path := self.folder / "stand-in.yaml", json.dumps(task | files).encode())
        return str(path)

    def _benchmarks(self, name: str, capability: Capability) -> Json:
        local = [task for task in capability.all_tasks if task.is_file or task.files]
        here = [task for task in local if not absence(lambda: find_inputs([*task.files, *task.fewshot_files]))]  # noqa: B023
        tasks: list = [task.model_dump(exclude_unset=True) | {"max_new_tokens": 8, "truncate": True} for task in here]
        for task in (task for task in capability.all_tasks if task not in here):
            self._note("One generated task stands in for tasks whose items are not here", task.label)
        made: Json = {"tasks": tasks + [self._task()] * (len(here) < len(capability.all_tasks)), "commands": []}
        for command in capability.commands:
            self._note("These commands are not run, and score zero", command.name)
            made["commands"].append(
                {"name": command.name, "run": [sys.executable, "-c", "print('{\"score\": 0}')", "{model}"]}
            )
        if sampled := capability.pass_at_k:
            own = sampled.model_dump(exclude_unset=True)
            if absence(lambda: find_inputs(sampled.files)):
                files = self._generated("evals", f"{name}.pass_at_k", "benchmarks that are not here")
                own = {"files": files, "prompt": "{text}", "reference": "{answer}"}
            made["pass_at_k"] = own | {"k": 2, "samples": 2, "max_new_tokens": 8}
        return made

    def capability(self, name: str, capability: Capability) -> Json:
        losses = [self._texts(f"{name}.{number}", texts) for number, texts in enumerate(capability.loss)]
        made = {"loss": losses, "limit": ITEMS, **self._benchmarks(name, capability)}
        if capability.guard:
            made["guard"] = capability.guard.model_dump(exclude_unset=True)
        if settings := capability.by_position:
            length, reason = self.scale.length(settings.length), "long documents"
            text = {"files": self._generated("evals", f"{name}.by_position", reason, 2, length // 6)}
            made["by_position"] = {"text": text, "length": length, "bins": 4, "windows": 2}
            made["by_position"] |= {"cut_to": length // 2} if settings.cut_to else {}
        if probes := capability.probes:
            lengths = sorted({self.scale.length(length, 384) for length in probes.lengths})
            made["probes"] = {"lengths": lengths, "tasks": probes.tasks, "depths": [0.5], "samples": 1}
        return made
