"""RULER and tool calls through the command line: scored, judged, compared, rehearsed and kept out of training."""

import json

import numpy as np
import pytest
import torch
from lm_eval.api.instance import Instance

from data_prep.read.tool_call_items import read_tool_call_items
from evals.measures.tool_call_prompts import PlainPrompts
from midtrain_common.errors import MidtrainError
from tests.midtrain.test_experiments import read
from tests.support.corpus import write_jsonl
from tests.support.harness import load_model
from tests.support.long_and_tool_items import english_tokenizer, tool_record, write_ruler_inputs
from tests.support.models import load, save_awkward

pytestmark = pytest.mark.slow


@pytest.fixture
def lab(project):
    folder = project.folder
    base = save_awkward(folder / "base", "llama", max_position_embeddings=700, num_hidden_layers=1, eos_token_id=0)
    project.tokenizer = english_tokenizer(base)
    inputs = write_ruler_inputs(folder)
    items = {"files": str(write_jsonl(folder / "tools.jsonl", [tool_record(n) for n in range(4)])), "num_fewshot": 1}
    passage = json.loads((folder / "squad.json").read_text())["data"][5]["paragraphs"][0]["context"]
    leaks = [f"{passage}\nWhat is code 15? Z15Q", tool_record(3)["question"][0][0]["content"]]

    def source(name, texts):
        return {"files": str(write_jsonl(folder / f"{name}.jsonl", [{"text": text} for text in texts]))}

    def numbers(start):
        return [" ".join(str(n * k) for k in range(1, 20)) for n in range(start, start + 40)]

    ruler = inputs | {"lengths": [600, 800], "tasks": ["niah_single_2", "qa_1"], "max_new_tokens": 3}
    screen = {"microanneal": {"anchor": "web", "candidates": ["math"], "targets": ["tools"]}, "tokens": 256}
    return project.change(
        base=str(base),
        sources={"web": source("web", [*numbers(100), *leaks]), "math": source("math", numbers(1000)), "code": None},
        stages={"anneal": None, "screen": screen | {"seeds": [1, 2]}},
        evals={
            "long": {"ruler": ruler, "limit": 2, "guard": {"tolerance": 0.5}},
            "tools": {"tool_calls": items | {"max_new_tokens": 3}, "tool_call_loss": items, "limit": 2},
        },
    )


def test_both_are_scored_judged_compared_and_protected(lab):
    assert lab.json("plan")
    output = lab.run()
    assert "past context" in output and "right tool calls by category" in output
    scores = json.loads((lab.stage("base") / "evals.json").read_text())["capabilities"]
    asked, past = (scores["long"]["ruler"][f"qa_1-{length}"] for length in (600, 800))
    assert 590 <= asked["shortest_prompt"] <= asked["longest_prompt"] <= 597 and past["past_context"] == 700

    # The loss and the replies are those of transformers on the same ids.
    model = load(lab.folder / "base")
    items = read_tool_call_items([str(lab.folder / "tools.jsonl")], [])
    stored = json.loads((lab.stage("base") / scores["tools"]["tool_calls"]["file"]).read_text())
    losses = []
    for number, item in enumerate(items[:2]):
        prompt = PlainPrompts(items, 1).prompt_ids(item, lab.tokenizer)
        (call,) = lab.tokenizer.codec.encode([f'shop.measure_{number}({{"size": {number}.5}})'])
        logits = model(torch.tensor([prompt + call])).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(call), reduction="none").tolist()
        reply = model.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)[0, len(prompt) :]
        assert stored["responses"][number] == lab.tokenizer.codec.decode(reply.tolist())
    assert scores["tools"]["tool_call_loss"]["score"] == pytest.approx(sum(losses) / len(losses), rel=1e-4)

    verdict = json.loads((lab.stage("screen") / "verdicts.json").read_text())["math"]
    assert [each["reading"] for each in verdict["targets"] + verdict["guards"]] == [
        "tool_calls",
        "tool_call_loss",
        "ruler",
    ]
    loss = verdict["targets"][1]
    assert loss["gain"] and loss["gain"] == pytest.approx(loss["control"] - loss["value"])
    overlap = json.loads((lab.work / "data/web/manifest.json").read_text())["benchmark_overlap"]
    assert overlap == {"long/ruler.squad": 1, "tools/tool_calls": 1}
    arm = next(path.name for path in lab.work.glob("stages/screen-math*"))
    compared = {row["name"] for row in lab.json("compare", "base", arm)["measures"]}
    assert compared >= {"long/ruler/qa_1-600", "long/ruler/(mean of 4)", "tools/tool_calls", "tools/tool_call_loss"}
    assert "Nothing to do" in lab.run()


def test_verdicts_and_merged_fits_go_by_the_metric_that_is_named_for_each_capability(lab):
    keys = {"objective": {"essays": 3, "tools": 1}, "by": {"tools": "tool_call_loss"}}
    mixes = {"current": {"web": 1}, "proposed": {"web": 1, "math": 1}}
    search = {"method": "merge", "anchor": "web", "candidates": ["math"], "for_tokens": 512, "runs": 5}
    essays = {"loss": [{"files": str(lab.folder / "essays.jsonl")}], "limit": 1}
    lab.change(
        evals={"long": None, "essays": essays, "tools": {"tool_calls": None}},
        stages={
            "screen": None,
            "trial": {"integration": keys | {"mixes": mixes, "gradient_sequences": 0}, "tokens": 128},
            "search": {"fit_mix": keys | search, "tokens": 128},
        },
    ).run()

    def losses(run):
        scores = read(lab, run, "evals.json")["capabilities"]
        return np.array([scores["essays"]["loss"], scores["tools"]["tool_call_loss"]["score"]])

    (target,) = read(lab, "trial")["proposed"]["targets"]
    assert target["reading"] == "loss and tool_call_loss"
    assert target["gain"] == pytest.approx((losses("trial-current") - losses("trial-proposed")) @ [0.75, 0.25])

    fits = {fit["capability"]: fit for fit in read(lab, "search", "fit.json")["fits"]}
    of_soups = [json.loads(path.read_text()) for path in lab.stage("search").glob("soups/*/scores/*.json")]
    values = [losses("search-control")[1], *(score["score"] for score in of_soups if "score" in score)]
    assert (fits["tools"]["reading"], len(values)) == ("tool_call_loss", 6)
    assert fits["tools"]["spread"] == pytest.approx(np.std(values, ddof=1))


def test_a_rehearsal_has_all_of_rulers_tasks_though_no_file_is_here(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)
    absent = {"files": "absent.jsonl"}
    # In this small tokenizer `cwe` does not fit in 4Ki, which `plan` refuses.
    ruler = {"lengths": ["8Ki", "64Ki"], "tasks": None, "text": [absent], "squad": "a.json", "hotpotqa": "b.json"}
    evals = {
        "long": {"ruler": ruler},
        "tools": {"tool_calls": absent | {"chat": True, "num_fewshot": 0}, "tool_call_loss": absent},
    }
    lab.change(evals=evals, stages={"screen": None, "anneal": {"tokens": 128, "mix": {"web": 1}}})
    assert "evals.tools: " in lab.command("plan")
    lab.run("--rehearse")
    scores = json.loads((lab.folder / "runs/rehearsals/work/stages/anneal/evals.json").read_text())["capabilities"]
    assert [cell["longest_prompt"] > 1900 for cell in scores["long"]["ruler"].values()] == [True] * 13
    assert scores["tools"].keys() == {"tool_calls", "tool_call_loss"}


def test_a_prompt_of_ids_is_read_as_it_is_and_ends_at_its_stop_token(tmp_path):
    model = load_model(save_awkward(tmp_path, "llama", num_hidden_layers=1))

    def replies(**settings):
        requests = [([5, 6, 7], settings | {"max_gen_toks": 6}), ([8], settings | {"max_gen_toks": 6})]
        answers = model.generate_until([Instance("generate_until", {}, request, 0) for request in requests])
        return [[int(word[1:]) for word in answer.split()] for answer in answers]

    first, second = replies()
    assert first == load(tmp_path).generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6)[0, 3:].tolist()
    assert replies(stop_token_ids=[first[2]]) == [first[:3], second]


@pytest.mark.parametrize(
    ("kind", "keys"),
    [("ruler", {"tasks": "niah_single_2"}), ("ruler", {"tasks": "qa_1"}), ("probes", {})],
)
def test_too_short_a_length_is_refused_before_any_source_is_prepared(lab, kind, keys):
    lab.change(evals={"long": {kind: keys | {"lengths": 40}}})
    for command in ("plan", "run"):
        with pytest.raises(MidtrainError, match=f"evals.long: {kind}: .* does not fit in 40 tokens"):
            lab.command(command)
    assert not list(lab.work.rglob("*.bin"))


def test_a_plan_waits_for_questions_that_are_not_here(lab):
    assert lab.change(evals={"long": {"ruler": {"squad": "absent.json"}}}).json("plan")["steps"]
