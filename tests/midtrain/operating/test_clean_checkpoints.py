"""Which held checkpoints and marks `clean` deletes, in a workdir that is written by hand."""

from megatron_ext.checkpoint.needed_steps import read_marks, write_marks
from megatron_ext.checkpoint.stage_folder import checkpoint_path, saved_steps
from midtrain_common.files import write_json
from tests.support.pretending import pretend_to_run

BATCH = 128

COMMAND = {"name": "bench", "run": ["true", "{model}"]}


def branch(step):
    return {"from": f"anneal@step-{step}", "tokens": BATCH, "mix": {"web": 1}}


def test_checkpoints_and_marks_go_once_nothing_needs_them(new_project):
    project = new_project().change(
        evals={"agents": {"commands": [COMMAND]}},
        stages={
            "anneal": {"tokens": 40 * BATCH, "keep_checkpoints": 2, "tasks_every": "7 steps"},
            "best": {"pick": {"best": "anneal", "by": "agents", "every": "10 steps"}},
            "started": branch(3),
        },
    )
    project.command("prepare")
    pretend_to_run(project, ["started"])
    project.change(stages={"started": None, "planned": branch(4)})
    steps = [1, 2, 3, 4, 5, 7, 10, 14, 20, 30, 39, 40]
    for step in steps[:-1]:
        checkpoint_path(project.stage(), step).mkdir()
    marks = project.work / "needed" / "anneal"
    owners = {2: "removed", 3: "started", 4: "planned", 5: "(eval)", 7: "(tasks)", 10: "(pick)", 33: "moved"}
    write_marks(marks, owners.items(), [])

    def clean():
        project.command("clean", "--yes")
        return saved_steps(project.stage()), sorted(step for step, _ in read_marks(marks))

    (project.stage() / "hf").mkdir()
    assert clean() == (steps, [2, 3, 4, 5, 7, 10])

    pretend_to_run(project, ["best"])
    (project.stage("best") / "hf").mkdir()
    write_json(project.stage("best") / "choice.json", {"run": "anneal", "step": 20})
    other_recipe = {"file": "other.yaml", "overrides": "", "keys": {}, "former_sources": [], "named_paths": []}
    write_json(other_record := project.work / ".recipes" / "other.json", other_recipe)
    assert clean() == (steps, [2, 3, 4, 5, 7, 10])
    other_record.unlink()
    # Nothing says why step 1 was kept, so it stays.
    assert clean() == ([1, 3, 4, 5, 7, 20, 39, 40], [3, 4, 5, 7])
