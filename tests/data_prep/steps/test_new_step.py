"""A new source step is one config class in the schema and one file under data_prep/steps."""

import json
import shutil
import subprocess
import sys

from data_prep.shards.dataset import TokenizedDataset
from data_prep.steps.discovery import transform_types
from midtrain_common.installation import OWN_PACKAGES, ROOT
from recipes.schema.steps.source_steps import STEPS
from tests.support.corpus import training_documents, write_documents

CONFIG = '''
class RareStart(SourceStep):
    """Drops documents whose first word begins many others, or is listed."""

    FILE_KEYS = ("banned",)

    most: int = 1
    """The most documents that may begin with one word."""
    banned: Location
    """A file of words that no document may begin with."""


'''
TRANSFORM = """
from pathlib import Path

from data_prep.steps.base import DocumentTransform
from recipes.schema.steps.custom import RareStart


class RareStartFilter(DocumentTransform[RareStart]):
    config_type = RareStart
    surveys = True

    def survey(self, document):
        return {document.text.split()[0]: 1}

    def finish_survey(self, counts):
        self.words = {word for word, count in counts.items() if count > self.config.most}
        self.words |= set(Path(self.config.banned).read_text().split())

    def process(self, document):
        word = document.text.split()[0]
        return document.dropped("common_start", word) if word in self.words else document
"""
PREPARE_TWICE = """
from pathlib import Path
from midtrain.cli import app

for banned in ("w3", "w4"):
    Path("banned.txt").write_text(banned)
    app(["prepare", "recipe.yaml", "--procs", "1"], standalone_mode=False)
"""


def test_every_step_of_the_schema_has_one_transform():
    assert set(transform_types()) == set(STEPS.values())


def test_a_new_step_builds_a_source_through_a_recipe(tmp_path, tokenizer):
    for package in OWN_PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package)
    schema = tmp_path / "recipes/schema/steps/custom.py"
    schema.write_text(schema.read_text().replace("class Python(", f"{CONFIG}class Python("))
    (tmp_path / "data_prep/steps/filters/rare_start.py").write_text(TRANSFORM)

    documents = [[1, 10], [1, 11], [1, 12], [2, 13], [2, 14], [3, 15], [4, 16]]
    files = str(write_documents(tmp_path / "a.jsonl", documents))
    recipe = {
        "workdir": "work",
        "tokenizer": str(tokenizer.file.path),
        "data": {"holdout_tokens": 0},
        "sources": {"a": {"files": files, "steps": [{"rare_start": {"most": 2, "banned": "banned.txt"}}]}},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    # `-c` puts the current folder first on the path, so the copy is what runs.
    subprocess.run([sys.executable, "-c", PREPARE_TWICE], cwd=tmp_path, check=True)

    # The second list is the one that counts, so the step's file is a part of the source's definition.
    dataset = TokenizedDataset((tmp_path / "work/data/a/dropped").resolve().parent)
    assert [ids[:-1] for ids in training_documents(dataset)] == [[2, 13], [2, 14], [3, 15]]
