"""What an export takes from settings that alter no training step: generation's, the tokenizer's, and sources' labels.

An edit to those refuses no stage. An export records their digests, so that `status` and `run` can name it.
"""

from collections.abc import Iterable
from contextlib import suppress

from megatron_ext.checkpoint.identify import ADAPTER_CONFIG
from megatron_ext.checkpoint.local_paths import without_local_paths
from megatron_ext.checkpoint.record import read_record
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.run_state import is_finished
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, digest, file_digest
from recipes.expand.runs import Run

SUBJECTS = {
    "generation": "The base's generation settings",
    "tokenizer": "The tokenizer's files",
    "sources": "The sources' licences, origins or `synthetic` labels",
}


def present_generation(lineage: Lineage, run: Run) -> Json | None:
    """The generation settings that the run's bases have now, or None if it descends from bases that disagree."""
    runs = lineage.workspace.runs
    origins = {origin.name for ancestor in runs.needed_for([run.name]) for origin in ancestor.origins}
    distinct = {digest(lineage.architecture(name).generation) for name in origins if name in runs.bases}
    return lineage.architecture(run.name).generation if len(distinct) == 1 else None


def tokenizer_files_digest(workspace: Workspace) -> str:
    return digest([file_digest(path) for path in workspace.tokenizer_identity.file.paths()])


def source_labels_digest(lineage: Lineage, run: Run) -> str:
    """A digest of what the recipe tells the run's card about the sources that it and its ancestors have read."""
    runs = lineage.workspace.runs
    names: set[str] = set()
    for ancestor in runs.needed_for([run.name]):
        if record := lineage.record(ancestor.name):
            names.update(record.shards)
        elif training := runs.training.get(ancestor.name):
            # A run has no record to read until its first save, whose digest must equal that of the later ones.
            names.update(lineage.recipe.sources_in(training.settings))
    labels = {
        name: [
            source.license,
            source.origin,
            source.is_synthetic,
            [each["license"] for each in source.generator_records],
        ]
        for name, source in sorted(lineage.recipe.sources.items())
        if name in names
    }
    return digest(without_local_paths(labels))


def settings_digests(lineage: Lineage, run: Run, tokenizer_digest: str) -> dict[str, str]:
    """The digests that an export of the run would record now, by the keys of `SUBJECTS`."""
    generation = present_generation(lineage, run)
    digests = {"tokenizer": tokenizer_digest, "sources": source_labels_digest(lineage, run)}
    return digests | ({} if generation is None else {"generation": digest(generation)})


def notes_on_exports(lineage: Lineage, runs: Iterable[Run]) -> list[str]:
    """Sentences on finished exports whose settings have been edited since, and on bases that have gained an adapter."""
    workspace = lineage.workspace
    finished = [run for run in runs if not run.is_arm and is_finished(workspace, run)]
    if not finished:
        return []
    notes = []
    names_by_subject: dict[str, list[str]] = {}
    # A base that is out of reach, and a damaged export, are reported by others.
    with suppress(MidtrainError):
        tokenizer_digest = tokenizer_files_digest(workspace)
        for run in finished:
            with suppress(MidtrainError):
                recorded = read_record(workspace.layout.export(run.name)).get("settings_digests", {})
                for key, present in settings_digests(lineage, run, tokenizer_digest).items():
                    if recorded.get(key, present) != present:
                        names_by_subject.setdefault(SUBJECTS[key], []).append(run.name)
        for name in workspace.runs.bases:
            if workspace.base_named(name).has_adapter:
                notes.append(f"{name}: its {ADAPTER_CONFIG} is passed over. The stages start from the weights alone.")
    return notes + [
        f"{subject} were edited after these were exported: {', '.join(names)}. "
        "To take the edit over, delete the stage's hf folder and run again."
        for subject, names in names_by_subject.items()
    ]
