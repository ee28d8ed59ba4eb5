"""What an export carries beside its weights, and what is noticed when it is read again."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megatron_ext.checkpoint import reader as reader_module
from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.checkpoint.local_paths import without_local_paths
from megatron_ext.checkpoint.model_card import model_card
from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.checkpoint.record import find_damage, find_missing, read_record, write_record
from megatron_ext.config.architecture import EMBEDDING, FINAL_NORM, HEAD
from midtrain.checkpoint_io import OutputOptions
from midtrain.commands.convert import convert
from midtrain.commands.soup import SoupOptions, soup
from midtrain.workdir import hub
from midtrain_common.errors import MidtrainError, NotFound
from midtrain_common.files import digest, write_json
from recipes.schema.rope import Rope
from tests.support.corpus import EOD
from tests.support.shared import ORACLE

PAD = EOD + 1
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}


def converted(source, out, to="hf", **options):
    convert(str(source), OutputOptions(out, to, **options))
    return out


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)


def served(folder):
    """Returns, as transformers reads them: the EOS ids of the tokenizer, config and generation, and temperature."""
    generation = transformers.GenerationConfig.from_pretrained(folder)
    ends = [kind.from_pretrained(folder).eos_token_id for kind in (transformers.AutoTokenizer, transformers.AutoConfig)]
    return *ends, generation.eos_token_id, generation.temperature


def files_naming(text, folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and str(text).encode() in path.read_bytes()]


@pytest.fixture
def base(awkward, tmp_path):
    folder = shutil.copytree(awkward["llama"], tmp_path / "base")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOD, 7], **SAMPLING}))
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, _name_or_path=str(folder))
    edit_json(
        folder / "tokenizer_config.json", cache_dir=str(folder), merges_file=str(folder), _name_or_path=str(folder)
    )
    return folder


def test_generation_settings_survive_a_round_trip(base, tmp_path):
    back = converted(converted(base, tmp_path / "megatron", "megatron"), tmp_path / "hf")
    assert served(back) == served(base) == (EOD, EOD, [EOD, 7], 0.6)


def test_a_base_without_generation_settings_stops_on_its_tokenizers_end(base, tmp_path):
    (base / "generation_config.json").unlink()
    edit_json(base / "config.json", eos_token_id=2)
    assert served(converted(base, tmp_path / "hf"))[:3] == (EOD, EOD, EOD)


def test_an_export_may_write_the_token_that_ends_documents(base, tmp_path):
    edit_json(base / "generation_config.json", suppress_tokens=[5, EOD], bad_words_ids=[[EOD]])
    edit_json(base / "generation_config.json", sequence_bias=[[[EOD], -100.0], [[5], -1.0]])
    generation = transformers.GenerationConfig.from_pretrained(converted(base, tmp_path / "hf"))
    assert (generation.suppress_tokens, generation.bad_words_ids) == ([5], None)
    assert generation.sequence_bias == [[[5], -1.0]]


@pytest.mark.parametrize(("before", "after"), [(32, 128), (20, 20)])
def test_a_generation_limit_at_the_models_length_follows_an_extension(base, before, after):
    edit_json(base / "generation_config.json", max_length=before)
    extended = open_checkpoint(base).architecture.with_rope(Rope(type="yarn", factor=4), 64)
    assert extended.generation["max_length"] == after and extended.generation["temperature"] == 0.6


@pytest.mark.parametrize(
    ("misread", "words"), [({"eos_token": "<|pad|>"}, "ends a text with"), ({"add_eos_token": True}, "opens or splits")]
)
def test_a_transformers_that_frames_text_otherwise_fails_the_export(base, tmp_path, monkeypatch, misread, words):
    real = transformers.AutoTokenizer.from_pretrained

    def from_pretrained(folder):
        tokenizer = real(folder)
        for key, value in misread.items():
            setattr(tokenizer, key, value)
        return tokenizer

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", from_pretrained)
    with pytest.raises(MidtrainError, match=words):
        converted(base, tmp_path / "hf")


def test_a_run_stops_on_the_end_of_its_documents_and_names_no_path(project, base, tmp_path):
    stages = {"anneal": {"seeds": [1, 2]}, "mean": {"soup": "anneal"}}
    sources = {"web": {"origin": f"a crawl in {tmp_path}/crawl"}}
    project.change(base=str(base), tokenizer={"eod": "<|pad|>"}, stages=stages, sources=sources).run()
    checkpoint = project.stage("anneal-seed1") / "checkpoints/step-4"
    soup([str(checkpoint), str(project.stage("anneal-seed2") / "hf")], SoupOptions(), OutputOptions(tmp_path / "soup"))
    exports = [project.stage("anneal-seed1") / "hf", project.stage("mean") / "hf", tmp_path / "soup"]
    exports.append(converted(project.stage("mean") / "checkpoints/step-0", tmp_path / "converted"))
    for export in exports:
        assert served(export) == (PAD, PAD, [PAD, EOD, 7], 0.6)
    for folder in (*exports, checkpoint, project.stage("mean") / "checkpoints"):
        assert files_naming(tmp_path.name, folder) == []
    assert [entry["name"] for entry in read_record(tmp_path / "soup")["ingredients"]] == [
        "anneal-seed1",
        "anneal-seed2",
    ]


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("/models/Qwen3-8B (apache-2.0), prompt qa", "Qwen3-8B (apache-2.0), prompt qa"),
        ("from ~/data/crawl/ and (../x/y.jsonl)", "from crawl and (y.jsonl)"),
        ("file:///data/web", "web"),
        ("login1:/home/ann/web", "login1:web"),
        ("`/home/ann/web`", "`web`"),
        ("from '/mnt/My Data/ann/web' and \"~/Ann Lee/x y.gz\"", "from 'web' and \"x y.gz\""),
        ("/mnt/My Data/ann/web.jsonl, 2024", "web.jsonl, 2024"),
        ("/models/q under MIT/Apache-2.0", "q under MIT/Apache-2.0"),
        ("/data/a /data/b/c ~/x/y/z s3://b/k/l", "a c z s3://b/k/l"),
        ("'/data/a' or 'Qwen/Qwen3-8B'", "'a' or 'Qwen/Qwen3-8B'"),
        (r"C:\Users\Ann Lee\web.jsonl (2024)", "web.jsonl (2024)"),
        (r"D:/data/a.gz and \\files\ann\b.gz", "a.gz and b.gz"),
        ("a.jsonl,/home/ann/b.jsonl;/home/ann/c.jsonl", "a.jsonl,b.jsonl;c.jsonl"),
        ("s3://ann:secret@bucket/a.jsonl", "s3://bucket/a.jsonl"),
        ("(https://example.org/a.gz?X-Amz-Expires=60&X-Amz-Signature=f00)", "(https://example.org/a.gz)"),
        *((text, text) for text in ("hf://datasets/a/b@v1/c", "https://example.org:8080/abs?id=7")),
        *((text, text) for text in ("Qwen/Qwen3-8B", "https://example.org/a/b", "MIT / Apache-2.0", "s3://b/key")),
    ],
)
def test_only_local_paths_are_cut(text, public):
    assert without_local_paths({"history": [text]}) == {"history": [public]}


def test_converting_a_soup_of_the_first_release_drops_its_paths(base, tmp_path):
    old = converted(base, tmp_path / "old")
    ingredients = [{"name": "private/runs/a", "path": "/private/runs/a", "weight": 1.0}]
    record = read_record(old) | {"ingredients": ingredients}
    write_json(old / "midtrain.json", record | {"digest": digest(record)})
    assert files_naming("private", converted(old, tmp_path / "new")) == []


def test_the_card_says_what_a_stage_was_exposed_to():
    source = {"tokens": 9, "license": None, "origin": None, "generators": [], "synthetic": False, "decontaminated": {}}
    sources = {"web": source | {"exposed": {"math/gsm8k": 1200, "qa/arc": 0}}, "code": source}
    card = model_card({"history": [{"name": "a", "from": ["base"], "tokens": 9, "seq_len": 3, "sources": sources}]})
    assert "trained on 1,200 documents of web that later turned out to match math/gsm8k" in card
    assert card.count("Contaminated") == 1


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json"])
def test_a_changed_bit_is_found_by_reading_and_a_lost_file_without(base, tmp_path, name):
    export = converted(base, tmp_path / "hf")
    (export / "README.md").write_text("My own card.")
    (export / "LICENSE").write_text("Mine too.")
    assert find_damage(export) is None
    flip_a_bit(export / name)
    assert find_missing(export) is None and f"{name} has changed" in find_damage(export)
    assert sum(find_damage(export, rank, 3) is not None for rank in range(3)) == 1
    (export / name).unlink()
    assert f"{name} is missing" in find_missing(export) and f"{name} is missing" in find_damage(export)


def test_an_export_of_the_first_release_is_held_to_its_sizes(base, tmp_path):
    weights = base / "model.safetensors"
    write_record(base, {"precision": "fp32", "sizes": {weights.name: weights.stat().st_size}})
    assert find_damage(converted(base, tmp_path / "hf")) is None
    weights.write_bytes(weights.read_bytes() + b" ")
    assert "wrong size" in find_missing(base) and "wrong size" in find_damage(base)


# With held-out text the base is scored first, and after that failure the ranks must start anew.
@pytest.mark.parametrize(
    ("to", "holdout_tokens"), [("hf", 0), ("megatron", 0), pytest.param("hf", 50, marks=pytest.mark.slow)]
)
def test_no_command_reads_a_damaged_model(project, base, tmp_path, to, holdout_tokens):
    model = converted(base, tmp_path / "model", to)
    flip_a_bit(next(model.glob("*.safetensors" if to == "hf" else "*.distcp")))
    for command in (
        lambda: converted(model, tmp_path / "out"),
        lambda: soup([str(base), str(model)], SoupOptions(), OutputOptions(tmp_path / "out")),
        project.change(base=str(model), data={"holdout_tokens": holdout_tokens}).run,
    ):
        with pytest.raises(MidtrainError, match=r"damaged: .* has changed since it was written"):
            command()
    assert not list(project.work.glob("stages/base/scores/*"))


@pytest.mark.parametrize(
    "head",
    [lambda rows: torch.cat([rows[:-1], rows[-1:] + 1e-3]), lambda rows: torch.cat([rows, rows[:1]])],
    ids=["last row", "one more row"],
)
def test_a_tied_head_is_compared_whole(base, monkeypatch, head):
    monkeypatch.setattr(reader_module, "SLAB_ELEMENTS", 5000)
    edit_tensors(base, lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}))
    assert HEAD not in open_reader(open_checkpoint(base)).shapes
    edit_tensors(base, lambda tensors: tensors.update({HEAD: head(tensors[EMBEDDING])}))
    with pytest.raises(MidtrainError, match="ties the embedding and the head, but they differ"):
        open_reader(open_checkpoint(base))


def test_olmo_cores_tied_head_is_compared_too(tmp_path):
    config = json.loads((ORACLE / "checkpoint/step8/config.json").read_text())
    config["model"]["tie_word_embeddings"] = True
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model_and_optim").symlink_to(ORACLE / "checkpoint/step8/model_and_optim")
    with pytest.raises(MidtrainError, match="ties the embedding and the head, but they differ"):
        open_reader(open_checkpoint(tmp_path))


def test_fp32_norms_among_bf16_weights_are_not_rounded(base, tmp_path):
    def round_matrices(tensors):
        tensors.update({name: tensor.bfloat16() for name, tensor in tensors.items() if tensor.dim() == 2})

    edit_tensors(base, round_matrices)
    before, after = (load_file(folder / "model.safetensors") for folder in (base, converted(base, tmp_path / "hf")))
    assert torch.equal(before[FINAL_NORM], after[FINAL_NORM])


def test_a_hub_pin_of_the_first_release_gains_its_generation_config_once_there_is_a_network(tmp_path, monkeypatch):
    asked = []

    def download(name, revision, patterns):
        asked.append((revision, patterns))
        if len(asked) == 1:
            raise NotFound("no network")

    monkeypatch.setattr(hub, "download", download)
    pin = {"id": "owner/model", "commit": "abc", "folder": str(tmp_path), "weights": True}
    write_json(tmp_path / f"{digest('owner/model')}.json", pin)
    assert [hub.fetch("owner/model", True, tmp_path, pin=True) for _ in range(3)] == [tmp_path] * 3
    assert asked == [("abc", ["generation_config.json"])] * 2
