"""RLVR probes through the command line. The model's words are w0 to w999, and a reward function judges them."""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from data_prep.loader.problems import Problem, problems_in
from data_prep.rewards import UserFunction
from data_prep.shards.dataset import TokenizedDataset
from data_prep.steps.custom.source import StepCode
from midtrain.runners.submission import frozen_recipe
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError, Stopped
from recipes.loading.loader import load_recipe, parse_recipe
from tests.support import chats
from tests.support.corpus import words, write_jsonl
from tests.support.engine_server import engine_server, vllm_python
from tests.support.models import save_awkward
from tests.support.project import Project

REWARD = """
import json
from threshold import LIMIT

def is_low(prompt, response, reference, log=None, limit=LIMIT):
    first = (response.split() or ["w999"])[0]
    reward = first[0] == "w" and int(first[1:]) < limit
    if log:
        with open(log, "a") as file:
            print(json.dumps([prompt, response, reference, reward]), file=file)
    return reward
"""


@pytest.fixture(scope="module")
def small_base(tmp_path_factory):
    return save_awkward(tmp_path_factory.mktemp("base"), "llama", num_hidden_layers=2)


@pytest.fixture
def new_probe(tmp_path, small_base, pools):
    def new_probe(name="project", **design):
        project = Project(tmp_path / name, small_base, pools)
        rows = [{"id": f"p{n}", "question": words(range(200 + n, 203 + n + n % 5)), "answer": n} for n in range(100)]
        (project.folder / "reward.py").write_text(REWARD)
        (project.folder / "threshold.py").write_text("LIMIT = 200")
        problems = {"files": str(write_jsonl(project.folder / "problems.jsonl", rows)), "prompt": "{question}\n"}
        project.recipe["sources"] = {
            "web": project.recipe["sources"]["web"] | {"role": "anchor"},
            "problems": problems | {"reference": "{answer}"},
        }
        sizes = {"steps": 3, "prompts": 4, "samples": 3, "rounds": 2, "max_new_tokens": 2, "k": 4}
        reward = {"file": str(project.folder / "reward.py"), "function": "is_low"}
        rlvr = {"data": "problems", "reward": reward, **sizes}
        project.recipe["stages"] = {"explore": {"rlvr": rlvr, "lr": {"peak": 1e-3}}}
        return project.change(data={"holdout_tokens": 60}, stages={"explore": {"rlvr": design}})

    return new_probe


def results(project):
    return json.loads((project.stage("explore") / "probe.json").read_text())["models"]


def test_the_results_follow_from_every_response_that_was_judged(new_probe, tmp_path):
    log = tmp_path / "judged.jsonl"
    project = new_probe(reward={"options": {"log": str(log)}})
    output = project.run()
    figures = results(project)["base"]["figures"]
    calls = [json.loads(line) for line in log.read_text().splitlines()]
    num_held_out = 4 * len(json.loads((project.stage("explore-base") / "heldout-after.json").read_text())["problems"])
    before, trained, after = calls[:num_held_out], calls[num_held_out:-num_held_out], calls[-num_held_out:]
    assert {call[0] for call in before} == {call[0] for call in after}
    assert not {call[0] for call in before} & {call[0] for call in trained}
    for suffix, held_out in (("_before", before), ("", after)):
        rewards = [call[3] for call in held_out]
        passes = [any(rewards[n : n + 4]) for n in range(0, len(rewards), 4)]
        assert figures[f"pass@1{suffix}"] == pytest.approx(statistics.fmean(rewards))
        assert figures[f"pass@k{suffix}"] == statistics.fmean(passes)

    curve = []
    rows = project.metrics("explore-base")
    for row in rows:
        step_calls = trained[: 3 * row["probe"]["groups"]]
        del trained[: len(step_calls)]
        groups = [[call[3] for call in step_calls[n : n + 3]] for n in range(0, len(step_calls), 3)]
        is_mixed = [len(set(group)) > 1 for group in groups]
        assert len(groups) == 8 - sum(is_mixed[:4])
        assert row["probe"]["groups_kept"] == sum(is_mixed)
        # After an update too, the sampler has the trainer's weights.
        assert row["probe"]["sampler_gap"] < 1e-4
        explained = project.json("explain", "explore-base", "--step", row["step"])["sequences"]
        assert {each["documents"][0]["id"] for each in explained} == {f"p{call[2]}" for call in step_calls[:12]}
        curve.append(statistics.fmean(call[3] for call in step_calls))
    assert not trained and any(row["probe"]["groups"] > 4 for row in rows)
    assert results(project)["base"]["curves"]["reward"] == pytest.approx(curve)
    assert figures["reward_area"] == pytest.approx(statistics.fmean(curve))
    assert f"{figures['reward_area']:.3f}" in output
    assert f"to a reward of {curve[-1]:.3f}" in output
    assert "Mean reward of all sampled responses" in (project.work / "report.html").read_text()

    (project.folder / "threshold.py").write_text("LIMIT = 300")
    with pytest.raises(MidtrainError, match=r"reward\.file"):
        project.run()


@pytest.mark.slow
def test_a_model_that_solves_nothing_ends_unchanged_and_its_random_control_does_not(new_probe):
    project = new_probe(reward={"options": {"limit": 0}}, random_control=True)
    project.run()
    models = results(project)
    assert [models[name]["curves"]["reward"] for name in ("base", "base (random)")] == [[0, 0, 0]] * 2
    assert [row["probe"]["groups"] for row in project.metrics("explore-base")] == [8, 8, 8]
    assert models["base"]["anchor_loss"] == models["base"]["anchor_loss_before"]
    assert models["base (random)"]["anchor_loss"] != models["base"]["anchor_loss"]
    assert "base, random rewards" in (project.work / "report.html").read_text()


@pytest.mark.slow
def test_two_ranks_and_a_stopped_probe_end_as_one_unbroken_rank_does(new_probe):
    whole, stopped, two = (new_probe(name, updates=2) for name in ("whole", "stopped", "two"))
    whole.run()
    with pytest.raises(Stopped):
        stopped.run(stop_after=2)
    stopped.run()
    assert stopped.exported("explore-base") == whole.exported("explore-base")
    assert results(stopped) == results(whole)
    assert stopped.metrics("explore-base")[-1]["tokens"] == whole.metrics("explore-base")[-1]["tokens"]
    two.run("--procs", 2, ranks=2)
    assert results(two)["base"]["curves"]["reward"] == results(whole)["base"]["curves"]["reward"]
    assert two.curve("explore-base") == pytest.approx(whole.curve("explore-base"), rel=1e-4, abs=1e-6)


@pytest.mark.slow
def test_a_killed_probe_ends_as_an_unbroken_one(new_probe):
    whole, killed = (new_probe(name, steps=16).change(stages={"explore": {"save_every": "2 steps"}}) for name in "ab")
    whole.run()
    killed.command("prepare")
    command = [sys.executable, "-m", "midtrain", "run", str(killed.path)]
    metrics = killed.stage("explore-base") / "metrics.jsonl"

    def wait_for_step(step):
        while not (metrics.is_file() and metrics.read_text().count("\n") >= step):
            assert process.poll() is None
            time.sleep(0.005)

    with subprocess.Popen(command) as process:
        wait_for_step(1)
        children = psutil.Process(process.pid).children(recursive=True)
        wait_for_step(5)
        process.kill()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    assert metrics.read_text().count("\n") < 16
    assert "resuming from step" in killed.run()
    assert killed.exported("explore-base") == whole.exported("explore-base")
    assert results(killed) == results(whole)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "settings", "gap"),
    [
        ("olmo3", {"precision": "bf16", "parallel": {"tensor": 2}}, 0.2),
        ("llama", {"parallel": {"pipeline": 2, "virtual": 2}}, 1e-4),
        ("olmo3", {"parallel": {"context": 2}, "micro_batch": 3, "recompute": True}, 1e-4),
        ("olmoe", {"parallel": {"expert": 2}}, 1e-4),
    ],
    ids=str,
)
def test_the_sampler_follows_the_trainer_in_other_layouts(new_probe, tmp_path, family, settings, gap):
    project = new_probe(prompts=3, rounds=4)
    project.change(base=str(save_awkward(tmp_path / "base", family)), stages={"explore": settings})
    project.run("--procs", 2, ranks=2)
    assert all(row["grad_norm"] > 0 and row["probe"]["sampler_gap"] < gap for row in project.metrics("explore-base"))


@pytest.mark.slow
def test_vllm_gets_each_steps_weights_on_each_rank(new_probe, tmp_path):
    with engine_server() as server:
        python = tmp_path / "python"
        python.write_text(f'#!/bin/sh\nSTAND_IN_ENGINE={server.socket_path} exec {vllm_python(tmp_path / "vllm")} "$@"')
        python.chmod(0o755)
        processes = set()
        server.may_answer = lambda _requests, process: processes.add(process) or True
        project = new_probe(sampler={"backend": "vllm", "python": str(python)}, until="7 w")
        project.run("--procs", 2, ranks=2)
    rows = project.metrics("explore-base")
    assert all(row["grad_norm"] > 0 and row["probe"]["sampler_gap"] < 1e-4 for row in rows)
    assert len(processes) == 2 and not any(map(psutil.pid_exists, processes))
    assert not (project.stage("explore-base") / "sampler").exists()


@pytest.mark.slow
def test_after_conversations_a_prompt_is_a_users_turn_and_the_turns_end_stops_a_response(new_probe):
    project = new_probe(steps=1)
    (template := project.folder / "chat.jinja").write_text(chats.TEMPLATE)
    records = (chats.as_record(f"c{n}", chats.drawn_turns(n, 2, length=1)) for n in range(400))
    project.change(
        tokenizer={"chat_template": str(template)},
        sources={"chats": {"files": str(write_jsonl(project.folder / "chats.jsonl", records)), "messages": "messages"}},
        stages={
            "tune": {"sft": {"data": "chats", "gradient_sequences": 1}, "tokens": 1536, "lr": {"peak": 3e-2}},
            "explore": {"from": "tune", "rlvr": {"max_new_tokens": 8}},
        },
    ).run()
    dataset = TokenizedDataset(Workspace(load_recipe(str(project.path))).shards("problems"))
    for problem in problems_in("problems", dataset, dataset.manifest.train):
        assert words(problem.prompt_ids) == f"{words([chats.USER])} {problem.prompt.strip()} {words([chats.ASSISTANT])}"
    held_out = json.loads((project.stage("explore-tune-base") / "heldout-before.json").read_text())
    assert held_out["length"] < 6
    assert not any("<|pad|>" in text for problem in held_out["problems"] for text in problem["responses"])


@pytest.mark.slow
def test_arms_are_judged_on_the_probes_own_measures(new_probe):
    project = new_probe(steps=2)
    math = {"files": str(project.folder / "math.jsonl")}
    screen = {"microanneal": {"anchor": "web", "candidates": ["math"]}, "tokens": 128, "seeds": [1, 2]}
    project.change(sources={"math": math}, stages={"screen": screen | {"judge_after": "explore"}}).run()
    area, pass_at_1 = json.loads((project.stage("screen") / "verdicts.json").read_text())["math"]["targets"]
    for target, reading, figure in ((area, "reward area", "reward_area"), (pass_at_1, "pass@1", "pass@1")):
        by_seed = [results(project)[f"screen-math-seed{seed}"]["figures"][figure] for seed in (1, 2)]
        assert (target["capability"], target["reading"]) == ("explore", reading)
        assert target["by_seed"] == pytest.approx(by_seed)
        assert target["interval"][0] <= target["gain"] <= target["interval"][1]


@pytest.mark.parametrize(
    "has_files", [pytest.param(True, marks=pytest.mark.slow), pytest.param(False, marks=pytest.mark.exhaustive)]
)
def test_it_is_rehearsed(new_probe, has_files):
    project = new_probe(sampler={"backend": "vllm", "python": "/nowhere/python"})
    if not has_files:
        (project.folder / "problems.jsonl").unlink()
        project.recipe["stages"]["explore"] |= {"rlvr": "problems", "seq_len": 2048}
        config = json.loads((Path(project.recipe["base"]) / "config.json").read_text())
        project.recipe |= {
            "base": {"init": config | {"max_position_embeddings": 2048}},
            "tokenizer": project.recipe["base"],
        }
    assert "after RLVR" in project.run("--rehearse")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens": 100}, "unknown key 'tokens'"),
        ({"z_loss": 0.1}, "'z_loss' does not apply"),
        ({"save_every": "1B"}, "save_every counts tokens"),
        ({"rlvr": {"max_new_tokens": 32}}, "must hold a prompt"),
        ({"rlvr": {"data": "web"}}, "holds plain text"),
        ({"rlvr": {"reward": {"function": "absent"}}}, "has no function 'absent'"),
        ({"rlvr": {"sampler": {"backend": "vllm", "args": {"tensor_parallel_size": 2}}}}, "one whole copy"),
        ({"parallel": {"tensor": 3}}, "tensor"),
    ],
    ids=str,
)
def test_plan_refuses(new_probe, changes, message):
    with pytest.raises(MidtrainError, match=message):
        new_probe().change(stages={"explore": changes}).command("plan")


def test_plan_refuses_to_sample_across_longropes_switch(new_probe):
    project = new_probe()
    rope = {"type": "longrope", "factor": 2, "long_factor": [2.0] * 8}
    long = {"tokens": 128, "seq_len": 64, "mix": {"web": 1}, "rope": rope}
    project.change(stages={"long": long, "explore": {"from": "long", "seq_len": 64}})
    with pytest.raises(MidtrainError, match="LongRoPE changes its factors when a text passes 32"):
        project.command("plan")


@pytest.mark.slow
def test_submitted_jobs_keep_the_reward_function_as_it_was(new_probe):
    project = new_probe()
    workspace = Workspace(load_recipe(str(project.path)))
    frozen = parse_recipe(frozen_recipe(workspace))
    reward = frozen.probes["explore"].design.reward
    original = StepCode.of(str(project.folder / "reward.py")).content_digest()
    (project.folder / "threshold.py").write_text("LIMIT = 0")
    assert StepCode.of(reward.file).content_digest() == original
    assert UserFunction(reward)(Problem("problems", "p1", "line 1", None, "w1", "1", False), "w5") == 1


@pytest.mark.slow
def test_plan_refuses_what_the_problems_show(new_probe):
    project = new_probe(max_new_tokens=26)
    project.command("prepare")
    with pytest.raises(MidtrainError, match=r"problems.jsonl, line \d+: its prompt has 7 tokens.* leaves 6"):
        project.command("plan")
    project.change(stages={"explore": {"rlvr": {"max_prompt_tokens": 6}}}).command("plan")
    with pytest.raises(MidtrainError, match="epochs of 'problems'"):
        project.change(stages={"explore": {"rlvr": {"steps": 30}}}).command("plan")
