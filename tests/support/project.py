"""A user's folder with a base, tagged sources and a recipe, and the commands run on it in this process."""

import json
from unittest import mock

from typer.testing import CliRunner

from megatron_ext.job_specs import TrainJob
from midtrain.cli import app
from recipes.loading.loader import merge
from tests.support.corpus import tagged_documents, write_documents
from tests.support.in_ranks import Borrowed, Call

SOURCES = ("web", "math", "code")


class Project:
    def __init__(self, folder, base, pools):
        self.folder = folder
        self.pools = pools
        self.work = folder / "work"
        self.documents = {name: tagged_documents(n, 200) for n, name in enumerate(SOURCES)}
        self.recipe = {
            "workdir": str(self.work),
            "base": str(base),
            "sources": {
                name: {"files": str(write_documents(folder / f"{name}.jsonl", documents))}
                for name, documents in self.documents.items()
            },
            "data": {"holdout_tokens": 0},
            "train": {
                "seq_len": 32,
                "batch_tokens": 128,
                # With `auto`, a step would be one micro-batch, and no gradient would be accumulated.
                "micro_batch": 1,
                "precision": "fp32",
                "lr": {"peak": 1e-3, "warmup": 0},
            },
            "stages": {"anneal": {"tokens": 512, "mix": {"web": 1, "math": 1}}},
        }

    def change(self, **changes):
        self.recipe = merge(self.recipe, changes)
        return self

    @property
    def path(self):
        (path := self.folder / "recipe.yaml").write_text(json.dumps(self.recipe))
        return path

    def command(self, name, *arguments, ranks=1, stop_after=None, fault=None):
        pool = Borrowed(self.pools[ranks])

        def run_job(job, link):
            if not isinstance(job, TrainJob):
                return pool.ranks.run(job, link)
            # Raised here and not in the ranks, which then need no restart.
            if error := pool.ranks.run(Call("run_job", (job, stop_after, fault)), link):
                raise error

        pool.run = run_job
        with mock.patch("midtrain.runners.local.RankPool", lambda _: pool):
            result = CliRunner().invoke(app, [name, str(self.path), *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    def run(self, *arguments, **options):
        return self.command("run", *arguments, **options)

    def json(self, name, *arguments):
        return json.loads(self.command(name, *arguments, "--json"))

    def stage(self, name="anneal"):
        return self.work / "stages" / name

    def metrics(self, name="anneal"):
        return [json.loads(line) for line in (self.stage(name) / "metrics.jsonl").read_text().splitlines()]

    def curve(self, name="anneal"):
        return [row[key] for row in self.metrics(name) for key in ("loss", "grad_norm")]

    def exported(self, name="anneal"):
        return (self.stage(name) / "hf" / "model.safetensors").read_bytes()

    def pieces(self, step, name="anneal"):
        """The step's tokens, rebuilt from the input files and from what `explain` says."""
        pieces = []
        for sequence in self.json("explain", name, "--step", step)["sequences"]:
            for piece in sequence["documents"]:
                whole = [*self.documents[sequence["source"]][int(piece["id"].removeprefix("doc"))], 1001]
                pieces.append(whole[piece["offset"] : piece["offset"] + piece["tokens"]])
        return pieces
