"""An SFT probe on conversations, from the recipe to the export."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from data_prep.shards.dataset import TokenizedDataset
from midtrain.runners.submission import frozen_recipe
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from recipes.loading.loader import load_recipe
from tests.support.chats import END, TEMPLATE, as_record, drawn_turns, rendered
from tests.support.corpus import EOD, words, write_documents, write_jsonl
from tests.support.models import load
from tests.support.shared import DATA, needs_data

TURNS = {f"chat{n}": drawn_turns(n, 2 + 2 * (n % 2), length=2 + n % 5) for n in range(60)}
TUNE = {"sft": {"data": "chats", "gradient_sequences": 2}, "tokens": 256, "lr": {"peak": 1e-3, "warmup": 0}}


def with_chats(project, records):
    return project.change(sources={"chats": {"files": str(write_jsonl(project.folder / "chats.jsonl", records))}})


@pytest.fixture
def lab(project):
    with_chats(project, [as_record(name, turns) for name, turns in TURNS.items()])
    (template := project.folder / "chat.jinja").write_text(TEMPLATE)
    return project.change(
        tokenizer={"chat_template": str(template)},
        sources={"web": {"role": "anchor"}, "math": None, "code": None, "chats": {"messages": "messages"}},
        data={"holdout_tokens": 60},
        train={"z_loss": 0},
        stages={"anneal": None, "tune": TUNE},
    )


def assistants_loss(model, conversations):
    losses = []
    for ids, is_trained in map(rendered, conversations):
        ids = torch.tensor(ids)
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses.append(each[torch.tensor(is_trained[1:])])
    return torch.cat(losses).mean().item()


def shown(lab, name):
    (document,) = lab.json("show", "chats", "--id", name)
    return document


@pytest.mark.slow
def test_the_loss_is_on_the_assistants_turns_and_the_export_serves_the_template(lab, awkward):
    answers = [{"q": words(turns[0]), "a": words(turns[1])} for turns in (drawn_turns(-n, 2) for n in range(100, 140))]
    source = {"files": str(write_jsonl(lab.folder / "answers.jsonl", answers)), "prompt": "{q}", "text": "{a}"}
    again = TUNE | {"sft": {"data": "answers", "gradient_sequences": 2}, "from": "tune"}
    lab.change(sources={"answers": source}, stages={"again": again, "anneal": {"tokens": 128, "mix": {"web": 1}}}).run()
    batch = lab.json("explain", "tune-base", "--step", 1)["sequences"]
    first = [TURNS[piece["id"]] for sequence in batch for piece in sequence["documents"]]
    assert {len(turns) for turns in first} == {2, 4}
    base = load(awkward["olmo3"])
    assert lab.metrics("tune-base")[0]["loss"] == pytest.approx(assistants_loss(base, first), abs=1e-4)

    held_out = [TURNS[document["id"]] for document in lab.json("show", "chats", "--held-out", "--count", 99)]
    result = json.loads((lab.stage("tune") / "probe.json").read_text())["models"]["base"]
    tuned = load(lab.stage("tune-base") / "hf")
    assert result["target_loss"] == pytest.approx(assistants_loss(tuned, held_out), abs=1e-4)

    # A prompt and its response go through the same template in a later probe.
    (answer,) = lab.json("show", "answers", "--id", f"{source['files']}:1")
    assert answer["token_ids"] == rendered(drawn_turns(-100, 2))[0]
    for run in ("tune-base", "again-tune-base"):
        served = AutoTokenizer.from_pretrained(lab.stage(run) / "hf")
        messages = as_record("", TURNS["chat1"])["messages"]
        assert served.apply_chat_template(messages)["input_ids"] == rendered(TURNS["chat1"])[0]
        assert sorted(load(lab.stage(run) / "hf").generation_config.eos_token_id) == [EOD, END]
    assert AutoTokenizer.from_pretrained(lab.stage("anneal") / "hf").chat_template is None

    (lab.folder / "chat.jinja").write_text(TEMPLATE.replace("w1", "w3"))
    with pytest.raises(MidtrainError, match="--restart tune"):
        lab.run()


@pytest.mark.slow
def test_long_conversations_end_at_a_turn_and_each_turn_is_kept_out_of_other_sources(lab):
    long, too_long = drawn_turns(100, 6, length=6), drawn_turns(101, 2, length=20)
    quoted = [[401], [402], [403], *drawn_turns(102, 1, length=23)]
    context = as_record("context", TURNS["chat1"])
    context["messages"][1]["weight"] = 0
    with_chats(lab, [as_record("long", long), as_record("too-long", too_long), as_record("quoted", quoted), context])
    web = write_documents(lab.folder / "web.jsonl", [quoted[3], *lab.documents["web"][:20]])
    printed = lab.change(sources={"web": {"files": str(web)}}, data={"holdout_tokens": 0}).command("prepare")
    assert "1 dropped as too_long" in printed and "1 replies are left off" in " ".join(printed.split())
    assert shown(lab, "long")["token_ids"] == rendered(long[:4])[0]
    assert TokenizedDataset(lab.work / "data" / "web").manifest.benchmark_overlap == {"sft/chats": 1}

    def trained(name):
        return " ".join(each["text"].strip() for each in shown(lab, name)["segments"] if not each["is_prompt"])

    assert trained("long") == f"{words(long[1])} <|pad|> {words(long[3])} <|pad|>"
    assert trained("context") == f"{words(TURNS['chat1'][3])} <|pad|>"
    assert lab.command("show", "chats", "--id", "long").count("loss │") == 2


def test_a_benchmark_is_kept_out_of_conversations_and_a_lost_message_stops_prepare(lab):
    item = drawn_turns(7, 1, length=20)[0]
    records = [as_record("leak", [[401], [402], item, [403]]), as_record("sound", TURNS["chat0"])]
    evals = {"quiz": {"loss": [{"files": str(write_documents(lab.folder / "quiz.jsonl", [item]))}]}}
    with_chats(lab, records).change(evals=evals, data={"holdout_tokens": 0}).command("prepare")
    assert (shown(lab, "leak")["reason"], shown(lab, "sound")["status"]) == ("contaminated", "train")
    records[0]["messages"][1]["reasoning"] = "w999"
    with pytest.raises(MidtrainError, match=r"line 1.*leaves out some of the assistant's reasoning"):
        with_chats(lab, records).command("prepare")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"stages": {"main": {"tokens": 128, "mix": {"chats": 1}}}}, "stages.main.mix: .*conversations.*flatten_chat"),
        ({"stages": {"main": {"tokens": 128, "mix": {"web": 1}, "from": "tune"}}}, "stages.main.from: .*SFT probe"),
        ({"stages": {"tune": {"packing": "concat"}}}, "stages.tune.sft: .*Take 'packing'"),
        ({"sources": {"chats": {"max_length": 64}}}, "sources.chats.max_length is above"),
        ({"sources": {"chats": {"text": "{text}"}}}, "'text'.* 'messages'"),
        ({"tokenizer": {"chat_template": "absent.jinja"}}, "tokenizer.chat_template: there is no file"),
    ],
)
def test_plan_refuses_what_cannot_be_trained(lab, changes, words):
    with pytest.raises(MidtrainError, match=words):
        lab.change(**changes).command("plan")


@pytest.mark.slow
def test_another_weight_of_a_later_reply_is_a_change_of_the_source(lab):
    lab.run()
    records = [as_record(name, turns) for name, turns in TURNS.items()]
    for record in records[1::2]:
        record["messages"][-1]["weight"] = 0
    with pytest.raises(MidtrainError, match=r"sources\.chats: its training documents changed"):
        with_chats(lab, records).run()

    # A benchmark has the shards written again, from tokens that are checked against those hashes.
    items = write_jsonl(lab.folder / "items.jsonl", [{"question": words(TURNS["chat4"][0] + TURNS["chat4"][1])}])
    lab.change(data={"decontaminate": [{"name": "new", "files": str(items)}]}).command("prepare")
    assert TokenizedDataset(lab.work / "data" / "chats").manifest.benchmark_overlap == {"new": 1}
    document = shown(lab, "chat1")
    assert shown(lab, document["dedup_id"]) == document


def test_plan_refuses_a_template_for_another_tokenizer(lab):
    (lab.folder / "chat.jinja").write_text(TEMPLATE.replace("<|pad|>", "<|im_end|>"))
    with pytest.raises(MidtrainError, match=r"sources\.chats: .*no control token.*tokenizer\.chat_template"):
        lab.command("plan")


@pytest.mark.slow
def test_sft_data_that_a_mix_reads_too_loses_another_probes_conversations(lab):
    question = drawn_turns(100, 1, length=12)[0]
    rows = [{"q": words(ids), "a": "w5"} for ids in (question, *drawn_turns(101, 5, length=12))]
    answers = {"files": str(write_jsonl(lab.folder / "answers.jsonl", rows)), "prompt": "{q} ", "text": "{a}"}
    with_chats(lab, [as_record("shared", [question, [401]])])
    lab.change(sources={"answers": answers}, stages={"other": TUNE | {"sft": "answers"}}, data={"holdout_tokens": 0})
    for stages, overlap in (({}, {}), ({"main": {"tokens": 128, "mix": {"answers": 1}}}, {"sft/chats": 1})):
        lab.change(stages=stages).command("prepare")
        assert TokenizedDataset(lab.work / "data" / "answers").manifest.benchmark_overlap == overlap


@pytest.mark.slow
def test_jobs_get_a_copy_of_the_template_and_another_workdir_none_of_its_shards(lab):
    lab.command("prepare")
    copy = Path(frozen_recipe(Workspace(load_recipe(str(lab.path))))["tokenizer"]["chat_template"])
    assert copy.is_relative_to(lab.work) and copy.read_text() == TEMPLATE
    lab.change(workdir=str(lab.folder / "other"), sources={"theirs": {"prepared": str(lab.work / "data" / "chats")}})
    with pytest.raises(MidtrainError, match=r"sources\.theirs: .*holds chats"):
        lab.command("prepare")


@pytest.mark.exhaustive
@needs_data
@pytest.mark.parametrize("file", ["tau_bench_airline_traces.jsonl.gz", "absent.jsonl"])
def test_conversations_of_any_length_are_rehearsed_with_a_hub_models_template(lab, file):
    lab.change(tokenizer={"chat_template": "HuggingFaceTB/SmolLM2-135M-Instruct", "path": "HuggingFaceTB/SmolLM2-135M"})
    lab.change(base="HuggingFaceTB/SmolLM2-135M", sources={"chats": {"files": str(DATA / "corpus" / file)}})
    assert "after SFT" in lab.run("--rehearse")
