"""Probes, merged mixes and gradient conflicts as jobs of a real Slurm, against the same recipe run locally."""

import json

import pytest

from tests.midtrain.test_experiments import with_candidates
from tests.midtrain.test_merged_mixes import DESIGN
from tests.midtrain.test_probe_chain import lab, small_base  # noqa: F401
from tests.slurm.test_cluster import TWO_NODES, drain

pytestmark = [pytest.mark.exhaustive, pytest.mark.usefixtures("cluster"), pytest.mark.timeout(2400)]


def numbers_in(value, path=""):
    if isinstance(value, dict | list):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: number for name, item in pairs for key, number in numbers_in(item, f"{path}/{name}").items()}
    return {path: value} if isinstance(value, int | float) else {}


def assert_slurm_matches_a_local_run(project, files, **slurm):
    def results(workdir):
        return numbers_in({file: json.loads((workdir / "stages" / file).read_text()) for file in files})

    project.run()
    local = results(project.work)
    workdir = project.folder / "submitted"
    project.change(workdir=str(workdir), slurm=TWO_NODES | slurm)
    project.work = workdir
    project.command("prepare")
    project.command("submit")
    drain(project, 2000)
    assert "every step is done" in project.command("submit")
    assert local and results(workdir) == pytest.approx(local, abs=1e-4)


def test_a_chain_of_probes_runs_on_two_nodes(lab):  # noqa: F811
    lab.change(stages={"screen": None})
    assert_slurm_matches_a_local_run(lab, [f"{probe}/probe.json" for probe in ("tune", "prefer", "explore")])


def test_soups_are_scored_and_gradients_compared_in_jobs(project):
    mixes = {"plain": {"web": 1}, "both": {"web": 1, "useful": 1}}
    stages = {
        "search": {"fit_mix": DESIGN | {"candidates": ["useful"], "runs": 5}, "tokens": 768},
        "trial": {"integration": {"mixes": mixes}, "tokens": 256},
    }
    with_candidates(project).change(stages=stages)
    assert_slurm_matches_a_local_run(project, ["search/fit.json", "trial/conflicts.json"], nodes=1)
