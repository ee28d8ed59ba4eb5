"""A microanneal that is judged after SFT, DPO and RL, through every command."""

import json

import numpy as np
import pytest
from transformers import AutoTokenizer

from data_prep.shards.dataset import TokenizedDataset
from midtrain_common.errors import MidtrainError
from tests.support.chats import ASSISTANT, END, TEMPLATE, USER, as_record, drawn_turns
from tests.support.corpus import words, write_documents, write_jsonl
from tests.support.models import save_awkward
from tests.support.project import Project

CHAIN = ("tune", "prefer", "explore")
ARMS = [f"screen-{arm}-seed{seed}" for arm in ("control", "math") for seed in (1, 2)]
PREFERENCE = ["preference_accuracy", "preference_margin"]
REWARD = "def is_even(prompt, response, reference):\n    return sum(response.encode()) % 2 == 0\n"
PAIRS = [drawn_turns(1000 + n, 3, length=9) for n in range(40)]
PROBLEMS = [drawn_turns(2000 + n, 1, length=9)[0] for n in range(40)]


@pytest.fixture(scope="module")
def small_base(tmp_path_factory):
    return save_awkward(tmp_path_factory.mktemp("base"), "llama", num_hidden_layers=2)


@pytest.fixture
def lab(tmp_path, small_base, pools):
    project = Project(tmp_path / "project", small_base, pools)
    folder = project.folder
    (folder / "chat.jinja").write_text(TEMPLATE)
    (folder / "reward.py").write_text(REWARD)
    chats = [as_record(f"chat{n}", drawn_turns(n, 2, length=9)) for n in range(40)]
    pairs = [dict(zip(("prompt", "chosen", "rejected"), map(words, pair), strict=True)) for pair in PAIRS]
    problems = [{"question": words(ids), "answer": n} for n, ids in enumerate(PROBLEMS)]
    leaks = [drawn_turns(0, 1, length=9)[0], PAIRS[0][0], PROBLEMS[0]]
    write_documents(folder / "math.jsonl", [*project.documents["math"], *leaks])
    reward = {"file": str(folder / "reward.py"), "function": "is_even"}
    sizes = {"steps": 2, "prompts": 2, "samples": 3, "max_new_tokens": 2, "k": 2}
    return project.change(
        tokenizer={"chat_template": str(folder / "chat.jinja")},
        sources={
            "web": {"role": "anchor"},
            "code": None,
            "chats": {"files": str(write_jsonl(folder / "chats.jsonl", chats)), "messages": "messages"},
            "pairs": {"files": str(write_jsonl(folder / "pairs.jsonl", pairs))}
            | {key: f"{{{key}}}" for key in ("prompt", "chosen", "rejected")},
            "problems": {
                "files": str(write_jsonl(folder / "problems.jsonl", problems)),
                "prompt": "{question}",
                "reference": "{answer}",
            },
        },
        data={"holdout_tokens": 80},
        evals={"math": {"loss": [{"files": str(write_documents(folder / "test.jsonl", drawn_turns(-1, 8, 20)))}]}},
        stages={
            "anneal": None,
            "explore": {
                "rlvr": {"data": "problems", "reward": reward, **sizes},
                "from": "prefer",
                "lr": {"peak": 1e-3},
            },
            "prefer": {"dpo": {"data": "pairs", "batch_pairs": 4, "pairs": 8}, "from": "tune", "lr": {"peak": 1e-3}},
            "tune": {"sft": {"data": "chats", "gradient_sequences": 2}, "tokens": 256, "lr": {"peak": 1e-3}},
            "screen": {
                "microanneal": {"anchor": "web", "candidates": ["math"]},
                "tokens": 256,
                "seeds": [1, 2],
                "judge_after": "explore",
            },
        },
    )


def stored(lab, stage, file):
    return json.loads((lab.stage(stage) / file).read_text())


@pytest.mark.slow
def test_a_microanneal_is_judged_after_sft_dpo_and_rl(lab):
    lab.run("screen")
    judged = [f"explore-prefer-tune-{arm}" for arm in ARMS]
    verdict = stored(lab, "screen", "verdicts.json")["math"]
    (on_benchmark,) = (target for target in verdict["targets"] if target["capability"] == "math")
    after = [stored(lab, run, "evals.json")["capabilities"]["math"]["loss"] for run in judged[2:]]
    assert verdict["judged_after"] == "explore" and on_benchmark["by_seed"] == pytest.approx(after)
    assert len({lab.exported(run) for run in (ARMS[0], f"tune-{ARMS[0]}", f"prefer-tune-{ARMS[0]}", judged[0])}) == 4
    assert list(stored(lab, "explore", "probe.json")["models"]) == [f"prefer-tune-{arm}" for arm in ARMS]

    # Every model reads the same examples, each in the one template, and the candidate has none of them.
    for prefix in ("tune", "prefer-tune", "explore-prefer-tune"):
        batches = [lab.json("explain", f"{prefix}-{arm}", "--step", 1)["sequences"] for arm in (ARMS[0], ARMS[-1])]
        assert batches[0] == batches[1]
    for source in ("chats", "pairs", "problems"):
        (document,) = lab.json("show", source, "--count", 1)
        prompt = document["token_ids"][: document["prompt_tokens"]]
        assert (prompt[0], len(prompt), prompt[-1]) == (USER, 11, ASSISTANT)
    overlap = TokenizedDataset(lab.work / "data" / "math").manifest.benchmark_overlap
    assert overlap == {"sft/chats": 1, "dpo/pairs": 1, "rlvr/problems": 1}
    export = lab.stage(judged[0]) / "hf"
    assert AutoTokenizer.from_pretrained(export).chat_template == TEMPLATE
    assert END in json.loads((export / "generation_config.json").read_text())["eos_token_id"]

    status, report = lab.command("status"), (lab.work / "report.html").read_text()
    for heading in ("tune: after SFT", "prefer: after DPO", "after RLVR"):
        assert heading in status and heading in report
    assert "after the probe <b>explore</b>" in report
    assert {step["state"] for step in lab.json("plan")["steps"]} == {"done"}
    assert "Nothing to submit" in lab.command("submit", "--dry-run")

    def figures(probe, field):
        """[arms, seeds]"""
        models = stored(lab, probe, "probe.json")["models"].values()
        return np.reshape([(model | model.get("figures", {}))[field] for model in models], (2, 2))

    (signals,) = lab.json("report")["signal_to_noise"]
    noise = {(row["capability"], row["reading"].replace(" ", "_")): row["noise"] for row in signals["metrics"]}
    own = {"tune": ["target_loss"], "prefer": PREFERENCE, "explore": ["reward_area", "pass@1"]}
    for probe, field in ((probe, field) for probe, fields in own.items() for field in fields):
        control, arm = figures(probe, field)
        assert noise[probe, field] == pytest.approx(np.std(arm - control, ddof=1) / 2**0.5, abs=1e-9)

    # After DPO, its own measures are targets.
    lab.change(stages={"screen": {"judge_after": "prefer"}}).command("report")
    *of_probe, on_benchmark = stored(lab, "screen", "verdicts.json")["math"]["targets"]
    assert on_benchmark["capability"] == "math"
    for target, field in zip(of_probe, PREFERENCE, strict=True):
        control, arm = figures("prefer", field)
        assert (target["capability"], target["reading"]) == ("prefer", field.replace("_", " "))
        assert target["by_seed"] == pytest.approx(arm) and target["gain"] == pytest.approx(np.mean(arm - control))
        assert target["interval"][0] < target["gain"] < target["interval"][1]


@pytest.mark.slow
def test_the_chain_is_rehearsed(lab):
    printed = lab.change(stages={"screen": {"seeds": [1]}}).run("--rehearse")
    assert all(f"after {kind}" in printed for kind in ("SFT", "DPO", "RLVR"))


def test_the_chain_is_planned_and_each_link_waits_on_slurm_for_the_one_before(lab, monkeypatch):
    monkeypatch.setenv("PATH", "")
    starts = {step["name"]: step["from"] for step in lab.json("plan")["steps"]}
    lines = lab.command("submit", "--dry-run").splitlines()
    for run in ARMS:
        for probe in CHAIN:
            assert starts[f"{probe}-{run}"] == [run]
            (line,) = (line for line in lines if f"train-{probe}-{run}.sbatch" in line)
            assert f"export-{run}" in line
            run = f"{probe}-{run}"
    assert len(starts) == 16


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ({"main": {"tokens": 128, "mix": {"pairs": 1}}}, "stages.main.mix: source 'pairs' holds preference pairs"),
        ({"screen": {"microanneal": {"candidates": ["problems"]}}}, "stages.screen.microanneal: .*holds problems"),
        ({"prefer": {"dpo": {"data": "math"}}}, "stages.prefer.dpo: .*plain text.*'chosen' and 'rejected'"),
        ({"tune": {"sft": {"data": "pairs"}}}, "stages.tune.sft: .*preference pairs.*'messages'"),
        ({"mean": {"soup": [f"prefer-tune-{arm}" for arm in ARMS]}}, "stages.mean.soup: .*the DPO probe 'prefer'"),
    ],
)
def test_plan_refuses_data_or_a_model_in_the_wrong_stage(lab, stages, message):
    with pytest.raises(MidtrainError, match=message):
        lab.change(stages=stages).command("plan")
