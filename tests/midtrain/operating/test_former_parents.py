"""What stages start from once their parent has been lengthened or rewound. Nothing is trained."""

import numpy as np
import pytest

from data_prep.loader.data_loader import DataLoader
from megatron_ext.checkpoint.identify import Checkpoint
from megatron_ext.checkpoint.record import inherited_reading, reading_after, write_record
from megatron_ext.checkpoint.stage_folder import checkpoint_path
from midtrain.workdir.branching.base_reading import replayed, with_later_rewinds
from midtrain.workdir.branching.reading import reading_of
from midtrain.workdir.changes import check_or_amend
from midtrain.workdir.choice import choice_in_words, taken_origins
from midtrain.workdir.definitions import weights_key
from midtrain.workdir.staleness import run_changes
from midtrain_common.files import write_json
from recipes.expand.runs import CheckpointRef
from tests.support.corpus import write_jsonl
from tests.support.pretending import lineage_of, pretend_to_run

BATCH = 128
FOLLOWERS = {
    "half": {"from": "anneal@50%", "tokens": BATCH, "mix": {"web": 1}},
    "best": {"pick": {"best": "anneal", "by": "code"}},
    "tail": {"soup": "anneal", "last": 3},
    "timing": {"from": "anneal", "sweep": {"data": "code", "starts": "50%", "shares": 0.5}},
    "tune": {"from": "anneal", "sft": {"data": "math", "anchor": "web"}, "tokens": BATCH, "lr": {"peak": 1e-3}},
}


@pytest.fixture
def project(new_project):
    project = new_project()
    return project.change(
        evals={"code": {"loss": {"files": str(write_jsonl(project.folder / "code-eval.jsonl", [{"text": "w7 w8"}]))}}}
    )


def origin_steps(lineage, stage):
    return {run.name: [origin.step for origin in run.origins] for run in lineage.workspace.runs.named(stage)}


def test_started_stages_stay_through_two_amendments_and_new_ones_follow_the_true_rates(project):
    project.change(
        sources={"math": {"prompt": "{id} ", "text": "{text}"}},
        stages={"anneal": {"tokens": 8 * BATCH, "mix": {"web": 1}, "save_every": "25%"}} | FOLLOWERS,
    ).command("prepare")
    pretend_to_run(project, [])
    first_keys = [weights_key(lineage_of(project), CheckpointRef("anneal", step)) for step in (4, None)]

    project.change(stages={"anneal": {"tokens": 16 * BATCH}})
    pretend_to_run(project, ["anneal"], amend=True)
    project.change(stages={f"{name}2": stage for name, stage in FOLLOWERS.items()})
    pretend_to_run(project, [])
    project.change(stages={"anneal": {"tokens": 32 * BATCH}})
    pretend_to_run(project, ["anneal"], amend=True)

    lineage = lineage_of(project)
    assert {name: changes for name, run in lineage.runs.items() if (changes := run_changes(lineage, run))} == {}
    assert [weights_key(lineage, CheckpointRef("anneal", step)) for step in (4, 8)] == first_keys
    assert [origin_steps(lineage, name) for name in ("half", "half2", "tail", "tail2", "tune", "tune2")] == [
        {"half": [4]},
        {"half2": [8]},
        {"tail": [8, 6, 4]},
        {"tail2": [16, 12, 8]},
        {"tune-anneal": [8]},
        {"tune2-anneal": [16]},
    ]
    for stage, steps in (("timing", range(5, 9)), ("timing2", range(9, 17))):
        trunk = lineage.loader_config(lineage.runs["anneal"]).settings.schedule
        for branch in lineage.workspace.runs.named(stage):
            assert (branch.parent.step + 1, branch.last_step) == (steps[0], len(steps))
            assert [branch.settings.schedule.at(n + 1) for n in range(len(steps))] == list(map(trunk.at, steps))
    assert trunk.at(9) == pytest.approx(1e-3 * 7 / 16)

    choice = {"run": "anneal", "step": None, "by": "code/loss", "candidates": {"anneal": 1.0}}
    write_json(project.stage("best") / "choice.json", choice)
    assert "chose anneal@step-8 of" in choice_in_words(lineage.workspace.layout, lineage.runs["best"])
    assert taken_origins(lineage.workspace.layout, lineage.runs["best"]) == (CheckpointRef("anneal", 8),)

    assert origin_steps(lineage_of(project, restart=["half"]), "half") == {"half": [16]}
    project.change(stages={"half": {"from": "anneal@step-4"}, "half2": {"from": "anneal@25%"}})
    lineage = lineage_of(project)
    assert run_changes(lineage, lineage.runs["half"]) == []
    assert 'from: was "anneal@step-8", now "anneal@step-4"' in run_changes(lineage, lineage.runs["half2"])


def test_an_amendment_of_abandoned_steps_applies_again_unless_it_is_brought_forward(project):
    project.change(stages={"anneal": {"tokens": 8 * BATCH}}).command("prepare")
    pretend_to_run(project, [])
    project.change(stages={"anneal": {"tokens": 16 * BATCH}})
    pretend_to_run(project, [], amend=True)
    checkpoint_path(project.stage(), 4).mkdir()
    write_record(checkpoint_path(project.stage(), 4), {"files": {}})
    output = " ".join(project.command("rewind", "anneal", "--step", 4).split())
    assert "amended again after step 8" in output
    assert "will be 0.000375 at step 5, 0 at step 8, 0.000438 at step 9 and 0 at step 16" in output

    project.change(stages={"timing": FOLLOWERS["timing"]})
    for amend, rate_at_7 in ((False, 1e-3 * 1 / 8), (True, 1e-3 * 9 / 16)):
        lineage = lineage_of(project, amend=amend)
        schedule = check_or_amend(lineage, lineage.runs["anneal"], amend).schedule
        assert schedule.at(7) == pytest.approx(rate_at_7)
        assert lineage.workspace.runs.named("timing")[0].settings.schedule.pieces == schedule.pieces


def positions_in(project, name, steps):
    lineage = lineage_of(project)
    loader = DataLoader(lineage.loader_config(lineage.runs[name]))
    pieces = (piece for step in steps for draw in loader.draws(step) for piece in loader.pieces(*draw))
    return [position for piece in pieces for position in range(piece.position, piece.position + piece.length)]


def test_data_that_a_rewind_left_out_is_read_by_no_stage_that_starts_later(project):
    web = {"mix": {"web": 1}}
    project.recipe["stages"] = {
        "anneal": web | {"tokens": 8 * BATCH},
        "early": web | {"from": "anneal@step-4", "tokens": 2 * BATCH},
        "blend": {"soup": ["early", "anneal@step-2"]},
        "before": web | {"from": "blend", "tokens": 40 * BATCH},
    }
    project.command("prepare")
    pretend_to_run(project, [])
    checkpoint_path(project.stage("before"), 40).rename(checkpoint_path(project.stage("before"), 1))
    lineage = lineage_of(project)
    planned = {"reading": reading_of(lineage, lineage.runs["anneal"])}
    record = reading_after(planned, {"web": 16}) | {"step": 4, "ancestors": [lineage.record("anneal").identity]}
    base = Checkpoint("megatron", checkpoint_path(project.stage(), 4), None, record=record)
    base.path.mkdir()
    write_record(base.path, {"files": {}})
    bad = positions_in(project, "anneal", [6, 7])
    started = positions_in(project, "before", range(1, 41))

    output = " ".join(project.command("rewind", "anneal", "--step", 4, "--skip-steps", "6-7").split())
    assert "before: began from an earlier checkpoint, and may still read that data" in output
    assert "early" not in output.replace(str(project.work), "")
    assert {source["padding"] for source in project.json("plan")["steps"][0]["sources"].values()} == {0}
    project.change(stages={"after": project.recipe["stages"]["before"]})
    later = positions_in(project, "after", range(1, 41))
    assert set(bad) & set(started) and not set(bad) & set(later)
    read = [*positions_in(project, "anneal", range(1, 5)), *positions_in(project, "early", [1, 2]), *later]
    assert len(set(read)) == len(read)

    # Another workdir learns of it from a later model's record, and from the stage that its base lies in.
    lineage = lineage_of(project)
    for record in ({"reading": reading_of(lineage, lineage.runs["after"])}, with_later_rewinds(base)):
        state = replayed(inherited_reading([record])["earlier"], lineage.workspace.shards("web"))
        assert state.counts.at(np.array(bad)).all()

    pretend_to_run(project, ["after"])
    project.command("rewind", "anneal", "--step", 4, "--skip-steps", 5)
    assert positions_in(project, "before", range(1, 41)) == started
    assert positions_in(project, "after", range(1, 41)) == later
