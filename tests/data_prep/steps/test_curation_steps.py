import json
import shutil
import socket
from collections import Counter

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from data_prep.read import tasks
from data_prep.read.builtin import math, python_docs
from data_prep.sandbox import bubblewrap
from data_prep.sandbox.bubblewrap import Limits, Sandbox
from data_prep.steps.transforms.private import mask
from data_prep.steps.verifiers.verify_answers import math_fault
from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile, train_tokenizer
from midtrain_common.errors import MidtrainError
from tests.support.corpus import build, training_documents, words, write_jsonl, write_word_tokenizer

needs_bwrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
ENGLISH = (
    "The committee met on a rainy morning, and agreed after a long debate to repair the old bridge before winter came."
)
GERMAN = "Der Ausschuss traf sich an einem Regentag und beschloss, die alte Brücke vor dem Winter zu reparieren."
CHINESE = "委员会在一个下雨的早晨开会，经过长时间的讨论，同意在冬天到来之前修好那座旧桥。"
CODE = "def area(r):\n    return 3.14159 * r ** 2\n" + "".join(f"print(area({n}), {n * n})\n" for n in range(9))


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    train_tokenizer(
        [one["text"] for one in python_docs()][:9], 300, "<|endoftext|>", folder := tmp_path_factory.mktemp("bpe")
    )
    own = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    own.add_special_tokens(["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"])
    own.save(str(folder / "tokenizer.json"))
    return Tokenizer(TokenizerFile(folder / "tokenizer.json"))


class Result:
    def __init__(self, corpus, tokenizer):
        self.corpus = corpus
        self.manifest = corpus.manifest
        self.tokenizer_path = tokenizer.file.path
        self.texts = [tokenizer.codec.decode(ids[:-1]) for ids in training_documents(corpus)]
        drops = sorted((corpus.folder / "dropped").glob("*.jsonl"))
        self.drops = [json.loads(line) for path in drops for line in path.read_text().splitlines()]
        self.reasons = [drop["reason"] for drop in self.drops]
        assert self.manifest.documents_in == self.manifest.documents_kept + len(self.drops)


@pytest.fixture
def through(tmp_path, bpe):
    def run(rows, *steps, holdout=0, **source):
        path = write_jsonl(tmp_path / "in.jsonl", [{"text": row} if isinstance(row, str) else row for row in rows])
        return Result(build(tmp_path / "data", bpe, holdout, files=str(path), steps=list(steps), **source), bpe)

    return run


def test_language_spares_code_and_formulas(through):
    formula = r"$\frac{a}{b} + \sum_{k=1}^n x_k = 12$ " * 9
    result = through([ENGLISH, GERMAN, CHINESE, CODE, formula], {"language": {"keep": ["EN", "zh-CN"]}})
    assert result.texts == [ENGLISH, CHINESE, CODE, formula] and result.drops[0]["evidence"].startswith("de")
    assert result.manifest.languages == {"en": 1, "zh": 1}
    with pytest.raises(MidtrainError, match="'english' is no ISO 639 code"):
        through([ENGLISH], {"language": {"keep": "English"}})


def test_repetition(through):
    assert through([ENGLISH * 2, "Buy now! " * 50, CHINESE * 9, CHINESE, CODE], "repetition").texts == [
        ENGLISH * 2,
        CHINESE,
        CODE,
    ]


def test_boilerplate_lines_go_and_common_code_stays(through, monkeypatch):
    monkeypatch.setattr(tasks, "TASK_BYTES", 500)
    footer = "Subscribe to our newsletter today"
    common = 'import numpy as np\nif __name__ == "__main__":'
    result = through(
        [*(f"Story {n} is told here in full.\n{common}\n{footer}" for n in range(12)), footer], "boilerplate"
    )
    assert result.texts == [f"Story {n} is told here in full.\n{common}" for n in range(12)]
    assert (result.reasons, result.manifest.edits) == (["boilerplate"], {"boilerplate_lines": 12})


def test_templates_are_thinned(through):
    rows = [*(f"Weather in City{n}: {n} degrees." for n in range(1000)), ENGLISH, CHINESE]
    result = through(rows, {"templates": {"max_documents": 100}})
    assert 70 < len(result.texts) < 130 and result.texts[-2:] == [ENGLISH, CHINESE]


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("Write to jane.doe+x@mail.invalid.org.", "Write to MASKED_EMAIL."),
        ("邮箱zhang@firm.cn，电话：13812345678。", "邮箱MASKED_EMAIL，电话：MASKED_PHONE。"),
        ("Call (415) 555-0132 or +44 20 7946 0958.", "Call MASKED_PHONE or MASKED_PHONE."),
        ("card 4111 1111 1111 1111, SSN 123-45-6789", "card MASKED_CARD, SSN MASKED_NATIONAL_ID"),
        ("身份证11010519491231002X号", "身份证MASKED_NATIONAL_ID号"),
        ("from 93.184.216.34:80", "from MASKED_IP:80"),
        (f'key = "AKIA{"Q" * 16}"', 'key = "MASKED_SECRET"'),
        ("DB_PASSWORD='k3jH8sLq0pZx'", "DB_PASSWORD='MASKED_SECRET'"),
        ("postgres://app:s3cret-pw@db/main", "postgres://app:MASKED_SECRET@db/main"),
        (
            f"-----BEGIN RSA PRIVATE KEY-----\n{'A' * 64}\n-----END RSA",
            "-----BEGIN RSA PRIVATE KEY-----MASKED_SECRET-----END RSA",
        ),
        *(
            (harmless, harmless)
            for harmless in (
                "900-300-1200 = -600, and 2^40 = 1099511627776",
                "y = x@w.T + a@self.weight; version 1.2.3.4 on 127.0.0.1 at 2024-05-20",
                "pi is 3.4111111111111111 and 4111111111111112 is even",
                "token = tokenizer.encode(text); password = args.password1234",
            )
        ),
    ],
)
def test_masking(text, masked):
    assert mask(text)[0] == masked


def test_masks_reach_the_shards_and_the_manifest(through):
    result = through(["mail a@b.org from 93.184.216.34"], {"mask_private": {"keep": "ip"}})
    assert (result.texts, result.manifest.edits) == (["mail MASKED_EMAIL from 93.184.216.34"], {"masked": 1})


def test_unsafe_words_count_only_whole(through, tmp_path):
    (tmp_path / "words.txt").write_bytes("\ufeff# a list\r\ngrue\r\n\r\nDark Lord\r\n坏词\r\n".encode())
    rows = [
        {"text": text, "risk": risk}
        for text, risk in [("gruel, dark lordship", 0), ("A GRUE, a dark-lord", 0), ("有坏词 grue", 0), ("fine", 0.9)]
    ]
    result = through(rows, {"unsafe": {"words": str(tmp_path / "words.txt"), "max_words": 1, "score": "{risk}"}})
    assert result.texts == ["gruel, dark lordship"] and result.reasons == ["unsafe"] * 3


def test_reliability(through):
    urls = ["https://En.Wiki.test/a", "http://spam.wiki.test:80/", "notwiki.test/b", None]
    result = through(
        [{"text": str(url), "url": url} for url in urls],
        {"reliability": {"allow": "wiki.test", "block": "spam.wiki.test"}},
    )
    assert result.texts == urls[:1]


@pytest.mark.parametrize("labels", [1, 2])
def test_a_classifiers_score_is_transformers_own(tmp_path, labels):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=1003, **sizes, num_labels=labels, initializer_range=1.0)
    )
    model.eval().save_pretrained(tmp_path / "model")
    tokenizer = write_word_tokenizer(tmp_path / "model")
    (tmp_path / "model/tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<|pad|>", "eos_token": "<|endoftext|>"}'
    )
    documents = [list(range(n, 3 * n)) for n in (30, 1, 20, 5, 9, 14)]
    logits = torch.cat([model(torch.tensor([ids])).logits for ids in documents])
    expected = (logits[:, 0] if labels == 1 else logits.softmax(-1)[:, 1]).tolist()
    step = {"quality": {"model": str(tmp_path / "model"), "label": "label_1", "min": float(np.median(expected))}}
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": words(ids)} for ids in documents])
    corpus = build(tmp_path / "data", tokenizer, files=str(path), steps=[step])
    assert [corpus.describe(n)["quality"] for n in range(3)] == pytest.approx(
        [e for e in expected if e > np.median(expected)], abs=1e-3
    )
    assert corpus.manifest.quality.p100 == pytest.approx(max(expected), abs=1e-2)


def scored_rows(count):
    return [
        {"text": f"{group} {n:04}", "lang": group, "score": n + offset}
        for group, offset in (("py", 0), ("rs", 5000))
        for n in range(count)
    ]


def test_quality_buckets_are_within_each_group(through):
    result = through(scored_rows(100), {"sample_by_quality": {"score": "{score}", "within": "{lang}"}})
    assert result.texts == [f"{group} {n:04}" for group in ("py", "rs") for n in range(80, 100)]
    with pytest.raises(MidtrainError, match=r"line 1: .* should be a number"):
        through([{"text": "a", "quality": "0,5"}], "sample_by_quality")


def test_upsampling_repeats_the_best_far_apart_and_never_what_is_held_out(through):
    result = through(
        scored_rows(1000), {"upsample": {"score": "{score}", "within": "{lang}", "factor": 3}}, holdout=200
    )
    counts = Counter(int(text[3:]) for text in result.texts if text.startswith("py"))
    means = [np.mean([counts[n] for n in range(start, start + 200)]) for start in range(0, 1000, 200)]
    assert means[:2] == [0, 0] and means[2] < means[3] < means[4] and max(counts.values()) == 7
    assert len(result.texts) == pytest.approx(6000, rel=0.05) and len(set(result.texts[:1000])) == 1000
    held_out = {tuple(ids.tolist()) for ids in result.corpus.held_out()}
    assert held_out and held_out.isdisjoint(map(tuple, training_documents(result.corpus)))


@pytest.mark.parametrize(
    ("solution", "reference", "fault"),
    [
        (r"So it is $\boxed{\frac{1}{2}}$.", "0.5", None),
        (r"\boxed{(x+1)^2}", "x^2+2x+1", None),
        ("It costs 1200.\n#### 1,200", "Steps.\n#### 1200", None),
        ("First 3, then more.\nThe answer is $18.", "18", None),
        ("She had 20 and lost 2.\nSo she has 18 eggs.", "18", None),
        (r"\boxed{\sqrt{8}}", r"2\sqrt{2}", None),
        (r"\boxed{2}", r"2\sqrt{2}", "wrong_answer"),
        (r"\boxed{18} was wrong, so \boxed{19}", "18", "wrong_answer"),
        ("The answer is 2*sqrt(3).", r"2\sqrt{3}", None),
        ("The answer is 2*sqrt(3).", "2", "wrong_answer"),
        (r"\boxed{2}", "2*sqrt(3)", "wrong_answer"),
        ("The answer is not 5.", "5", "wrong_answer"),
        ("#### 5 million", "5", "wrong_answer"),
        (r"\boxed{0.0000001}", "0.0000002", "wrong_answer"),
        ("Answer: -18", "18", "wrong_answer"),
        ("He has 3 and then\nadds 15 to make 18", "18", "no_answer"),
        (r"\boxed{18", "18", "no_answer"),
    ],
)
def test_math_answers(solution, reference, fault):
    assert (math_fault(solution, reference) or [None])[0] == fault


def test_verify_math_as_a_step(through):
    rows = [
        problem | {"answer": str(int(problem["answer"]) + n % 2)} for n, problem in zip(range(6), math(), strict=False)
    ]
    assert through(rows, {"verify_math": {"solution": "{text}"}}).texts == [row["text"] for row in rows[::2]]


def test_qa_answers_need_evidence_and_get_spans(through):
    context = "In 1985 the Bridge-Keeper left. 他去了北京。"
    rows = [
        {"text": answer, "answer": answer, "context": context}
        for answer in ("bridge keeper", "北京", "85", "ridge", "Paris")
    ]
    result = through(rows, "verify_qa")
    assert [context[slice(*result.corpus.describe(n)["answer_span"])] for n in range(2)] == ["Bridge-Keeper", "北京"]
    assert result.reasons == ["unsupported_answer"] * 3


def test_traces(through):
    steps = "".join(f"Step {n} gives {n * n}. " for n in range(40))
    traces = [
        f"{ENGLISH} Answer: 4",
        f"{steps}\nAnswer: 4",
        f"{steps}\nAnswer: 5",
        f"{steps}{'Wait, let me check. ' * 150}Answer: 4",
        "4",
        f"<think>{steps}",
    ]
    result = through(
        [{"text": text, "gold": "4"} for text in traces], {"verify_trace": {"reference": "{gold}", "tiers": [200, 400]}}
    )
    assert result.reasons == ["wrong_answer", "looping", "trace_length", "no_answer"]
    assert result.manifest.tiers == {"easy": 1, "hard": 1}


@needs_bwrap
def test_code_must_parse_lint_and_pass(through):
    programs = [
        "def f(x): return x + 1",
        "def f(x) return",
        "def f(x): return y",
        "def f(x): return x",
        "import os\nos._exit(0)",
    ]
    rows = [{"text": code, "tests": ["assert f(1) == 2", "assert f(2) == 3"]} for code in programs]
    failing = "def test_it({}): assert f(1) == 5"
    suites = [failing.format(""), f"async {failing.format('')}", f"class TestF:\n {failing.format('self')}"]
    suites += [
        f"from unittest import TestCase\nclass A(TestCase):\n {failing.format('self')}",
        "def check(g): assert g(1) == 5",
    ]
    rows += [{"text": programs[0], "tests": tests} for tests in suites]
    result = through(rows, {"verify_code": {"tests": "{tests}"}})
    assert (result.texts, result.reasons) == (programs[:1], ["syntax", "lint", *["tests"] * 6, "no_tests"])


@needs_bwrap
def test_the_sandbox_contains_its_code(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    (tmp_path / "private").write_text("x")
    box = Sandbox(Limits(20, 300 << 20, 10_000))
    marker = tmp_path / "written"
    assert box.run("open('scratch', 'w').write('x')\nimport os\nassert 'SECRET' not in os.environ", "") is None
    assert "over 1 seconds" in box.run("import os\nos.fork()\nwhile True: pass", "", seconds=1)
    assert "MemoryError" in box.run("x = bytearray(10**9)", "")
    assert "bytes of output" in box.run("while True: print('x' * 999)", "")
    assert box.run(f"open('{marker}', 'w')", "") and not marker.exists()
    assert "Read-only" in box.run("import sys\nopen(sys.prefix + '/written', 'w')", "")
    assert "No such file" in box.run(f"open('{tmp_path}/private')", "")
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert "refused" in box.run(f"import socket\nsocket.create_connection({server.getsockname()})", "")


def test_without_isolation_no_code_runs(through, monkeypatch, tmp_path):
    bubblewrap.bwrap_command.cache_clear()
    monkeypatch.setenv("PATH", "")
    with pytest.raises(MidtrainError, match="needs bubblewrap"):
        through([{"text": f"open('{tmp_path}/ran', 'w')", "t": "pass"}], {"verify_code": {"tests": "{t}"}})
    assert not (tmp_path / "ran").exists()


def test_fim_comes_in_both_orders_and_loses_nothing(through, bpe):
    rows = [f"{n} {CHINESE} <|fim_middle|> {CODE}" for n in range(200)]
    corpus = through(rows, "fim").corpus
    orders = Counter()
    decode = bpe.codec.decode
    for ids, row in zip(training_documents(corpus), rows, strict=True):
        cuts = [at for at, token in enumerate(ids) if token >= 300]
        orders[tuple(ids[at] for at in cuts)] += 1
        pieces = {ids[a]: ids[a + 1 : b] for a, b in zip(cuts, [*cuts[1:], -1], strict=False)} or {0: ids[:-1]}
        assert "".join(decode(piece) for _, piece in sorted(pieces.items())) == row
    assert (
        orders.keys() == {(), (300, 302, 301), (302, 300, 301)} and 80 < orders[()] < 120 and min(orders.values()) > 30
    )


def test_chats_and_tool_calls_become_plain_text(through):
    call = {"function": {"name": "find", "arguments": '{"city": "Oslo"}'}}
    openai = [
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": [{"type": "text", "text": "Hi<|im_end|>"}]},
    ]
    openai += [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": {"degrees": 3}},
    ]
    rows = [
        {"messages": openai},
        {"messages": json.dumps([{"from": "human", "value": "A"}, {"from": "gpt", "value": "B"}])},
        {"messages": []},
    ]
    result = through(rows, {"flatten_chat": {"system": False}})
    assert (result.texts, result.reasons) == (['Hi\n\nfind({"city": "Oslo"})\n\n{"degrees": 3}', "A\n\nB"], ["empty"])


def test_qa_is_rendered_in_varied_formats(through):
    rows = [{"question": f"Pick {n}?", "options": ["1", "0", "{x}"], "answer": 1} for n in range(60)]
    texts = through(rows, {"render_qa": {"choices": "options", "answer_is": "index"}}).texts
    assert len({text.replace(f"Pick {n}?", "") for n, text in enumerate(texts)}) > 12
    assert all(text.endswith(("B. 0", "B) 0")) and "{x}" in text for text in texts)
    with pytest.raises(ValueError, match="set answer_is"):
        through(rows, {"render_qa": {"choices": "options"}})
    with pytest.raises(MidtrainError, match="has a list 'options'"):
        through(rows, "render_qa")


def test_a_users_function_is_a_step_and_editing_it_rebuilds(through, tmp_path):
    step = {"python": {"file": str(path := tmp_path / "mine.py"), "function": "shout", "options": {"least": 2}}}
    path.write_text("def shout(text, fields, least):\n    return fields['n'] >= least and text.upper()")
    rows = [{"text": "a", "n": 1}, {"text": "b", "n": 2}]
    result = through(rows, step)
    assert (result.texts, result.reasons) == (["B"], ["shout"])
    source = {"files": str(tmp_path / "in.jsonl"), "steps": [step]}
    for body, cause in [
        ("return 1 / 0", r"in.jsonl, line 1: .*mine.py, line 2: ZeroDivisionError"),
        ("pass", "returned None"),
    ]:
        path.write_text(f"def shout(text, fields, least):\n    {body}")
        with pytest.raises(MidtrainError, match=cause):
            build(tmp_path / "data", Tokenizer(TokenizerFile(result.tokenizer_path)), **source)
