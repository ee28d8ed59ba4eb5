"""The path of every file and folder in a workdir. docs/runs.md describes them for users.

Two kinds of folder are laid out by the packages that fill them: a source's folder by `data_prep`, and a run's
checkpoints and metrics by `megatron_ext.checkpoint.stage_folder`. The names are stored data, so none may change.
"""

from dataclasses import dataclass
from pathlib import Path

from data_prep.shards.manifest import DROPPED, MANIFEST
from recipes.expand.runs import CheckpointRef

STAGE_RECORD = "stage.json"


@dataclass(frozen=True)
class Layout:
    """The paths under one workdir. No method writes. `name` is that of a run, a base or an experiment."""

    root: Path

    # Files of the whole recipe.

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def criteria(self) -> Path:
        """The digest of the settings under which verdicts were drawn."""
        return self.root / "criteria.json"

    @property
    def events(self) -> Path:
        """The folder that says which events the `notify` command has been told of. slurm/notify.sh names it too."""
        return self.root / "events"

    def lock(self, name: str) -> Path:
        return self.root / ".locks" / name

    @property
    def recipe_records(self) -> Path:
        """The folder that says what each recipe file uses of the workdir."""
        return self.root / ".recipes"

    def restarted(self, timestamp: str) -> Path:
        """The folder to which `--restart` moves the work of stages."""
        return self.root / "restarted" / timestamp

    def submission(self, label: str) -> Path:
        """The folder of one `submit`: its scripts, and its copies of the recipe and the code."""
        return self.root / "slurm" / label

    @property
    def doctor(self) -> Path:
        """The folder of the doctor jobs' results."""
        return self.root / "doctor"

    @property
    def out_of_memory(self) -> Path:
        """The folder of the marks for micro-batch sizes that have run out of memory."""
        return self.doctor / "out-of-memory"

    def measured_memory(self, key: str) -> Path:
        """What a doctor job measured, where a training job finds it."""
        return self.doctor / "memory" / f"{key}.json"

    # Inputs.

    def source(self, source: str) -> Path:
        """The folder of a source's builds, caches and manifest."""
        return self.root / "data" / source

    def manifest(self, source: str) -> Path:
        """The manifest of the source's build that was prepared last."""
        return self.source(source) / MANIFEST

    def dropped_documents(self, source: str) -> Path:
        return self.source(source) / DROPPED

    @property
    def tokenizer_identity(self) -> Path:
        return self.root / "tokenizer" / "identity.json"

    def tokenizer(self, key: str) -> Path:
        return self.root / "tokenizer" / key

    def base_checksums(self, name: str) -> Path:
        return self.root / "bases" / f"{name}.json"

    @property
    def hub_commits(self) -> Path:
        """The folder that records the commit at which each hub id was first fetched."""
        return self.root / "hub"

    @property
    def benchmark_indexes(self) -> Path:
        return self.root / "benchmarks"

    @property
    def lm_eval_tasks(self) -> Path:
        return self.root / "tasks"

    @property
    def fetched(self) -> Path:
        """The folder of the copies that Slurm jobs read in place of remote or editable files."""
        return self.root / "fetched"

    # Files of one run.

    def stage(self, name: str) -> Path:
        return self.root / "stages" / name

    def stage_record(self, name: str) -> Path:
        return self.stage(name) / STAGE_RECORD

    def stage_records(self) -> list[Path]:
        """Every `stage.json`, also of runs that the recipe no longer has."""
        return sorted(self.root.glob(f"stages/*/{STAGE_RECORD}"))

    def export(self, name: str) -> Path:
        """The Hugging Face folder of a finished run."""
        return self.stage(name) / "hf"

    def model_card(self, name: str) -> Path:
        return self.export(name) / "README.md"

    def needed_steps(self, name: str) -> Path:
        """The folder of marks on the run's steps that other stages need. `--restart` leaves it where it is."""
        return self.root / "needed" / name

    def deletion_mark(self, name: str) -> Path:
        """An empty file that is there from before an arm's export until its checkpoints have been deleted."""
        return self.stage(name) / ".checkpoints-to-delete"

    def skip_list(self, name: str, key: str) -> Path:
        """A list of the documents that a run leaves out because they match scored text."""
        return self.stage(name) / "skips" / f"{key}.npz"

    def former_end(self, name: str, step: int) -> Path:
        """The folder with the export and the results that a run had before it was lengthened past that step."""
        return self.stage(name) / "ends" / f"step-{step}"

    def former_ends(self, name: str) -> set[int]:
        """The steps that have such a folder. Their checkpoints are never pruned."""
        steps = (path.name.removeprefix("step-") for path in self.stage(name).glob("ends/step-*"))
        return {int(step) for step in steps if step.isdigit()}

    def rewinds(self, name: str) -> Path:
        return self.stage(name) / "rewound"

    def rewind(self, name: str, number: int) -> Path:
        """The folder to which a run's `number`-th rewind, counted from 1, moved the abandoned work."""
        return self.rewinds(name) / str(number)

    def longrope_factors(self, name: str) -> Path:
        return self.stage(name) / "longrope.json"

    def longrope_trials(self, name: str, key: str) -> Path:
        """The losses of the candidates tried so far, from which a stopped search goes on."""
        return self.stage(name) / f"longrope-{key}.json"

    def probe_figures(self, name: str) -> Path:
        """What a probe's run has measured itself, as numbers by name."""
        return self.stage(name) / "figures.json"

    def gradient_cosine(self, name: str) -> Path:
        return self.stage(name) / "gradients.json"

    # Scores and decisions.

    def scores(self, name: str) -> Path:
        """The folder with one file for each measurement of a run's models."""
        return self.stage(name) / "scores"

    def evals(self, model: CheckpointRef) -> Path:
        """The summary of one model's scores."""
        return self.stage(model.name) / (f"evals-step-{model.step}.json" if model.step else "evals.json")

    def gate(self, name: str) -> Path:
        return self.stage(name) / "gate.json"

    def task_failure(self, name: str) -> Path:
        """Why the tasks beside a run failed, until they succeed."""
        return self.stage(name) / "tasks-failure.json"

    def choice(self, name: str) -> Path:
        return self.stage(name) / "choice.json"

    def guards(self, name: str) -> Path:
        return self.stage(name) / "guards.json"

    def verdicts(self, name: str) -> Path:
        return self.stage(name) / "verdicts.json"

    def conflicts(self, name: str) -> Path:
        return self.stage(name) / "conflicts.json"

    def mix_soups(self, name: str) -> Path:
        """The folder in which each soup of a `fit_mix` has one for its scores."""
        return self.stage(name) / "soups"

    def mix_fit(self, name: str) -> Path:
        return self.stage(name) / "fit.json"

    def proposal(self, name: str) -> Path:
        return self.stage(name) / "proposal.yaml"

    def proposal_checksum(self, name: str) -> Path:
        """The checksum of the proposal as it was written. The user may edit the proposal."""
        return self.stage(name) / ".proposal.json"

    def probe_results(self, name: str) -> Path:
        return self.stage(name) / "probe.json"
