import json
import random
import textwrap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import near_copies
from benchmarks.near_copies import dropped
from data_prep.dedup import alignment, differences
from data_prep.exchange import sorting
from tests.support.shared import DATA, needs_data


def prose(seed, sentences=50):
    rng = random.Random(seed)
    words = ["".join(rng.choices("abcdefghiklmnoprstu", k=5)) for _ in range(12 * sentences)]
    return " ".join(" ".join(words[at : at + 12]).capitalize() + "." for at in range(0, len(words), 12))


def with_typos(text, *positions):
    return " ".join("typo" if at in positions else word for at, word in enumerate(text.split(" ")))


BODY = prose(0)
MORE = prose(1)


def chat(request):
    return json.dumps([{"role": "system", "content": BODY}, {"role": "user", "content": request}])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (f"{BODY}\nQ: Who won the final?\nA: Denver", f"{BODY}\nQ: Who lost the final?\nA: Carolina"),
        (f"{BODY} Who was the first king?", f"{BODY} Who was the last king?"),
        (f"Who was the first king?\n{BODY}", f"Who was the last king?\n{BODY}"),
        (f"Who ruled the town after the war\n{BODY}", f"Who was Count of Melfi\n{BODY}"),
        (f"{BODY}\nWho won in May 2015", f"{BODY}\nWho won in June 2016"),
        (f"{BODY}\nWhich is not a mammal?", f"{BODY}\nWhich is a mammal?"),
        (f"After the war, who ruled?\n{BODY}", f"Who ruled?\n{BODY}"),
        (f"{BODY}\nDid Ann beat Bob?", f"{BODY}\nDid Bob beat Ann?"),
        (f"{BODY}\nWho won?\nDenver", f"{BODY}\nWho won?\nCarolina"),
        (f"{BODY}\n问：谁赢了？", f"{BODY}\n问：谁输了？"),
        (f"介绍Tesla的生平\n{BODY}", f"列出Tesla的发明\n{BODY}"),
        (f"{BODY}\nWho won?\n{MORE}", f"{BODY}\nWho lost?\n{MORE}"),
        (f"{BODY}\nSend my parcel back.\n{MORE}", f"{BODY}\nI want another seat, please.\n{MORE}"),
        (f"{BODY} Name a river of Spain.", f"{BODY} Name the capital of Peru."),
        (f"{BODY}\n\nBook a flight to Paris.\n\nDone.", f"{BODY}\n\nBook a flight to Rome.\n\nDone."),
        (f"{BODY}\n\ncancel order 12\n\ndone", f"{BODY}\n\ncancel order 21\n\ndone"),
        (f"{BODY}\n\nCompute 12 + 7.", f"{BODY}\n\nCompute 12 - 7."),
        (f"{BODY}\nWhat is x + y?", f"{BODY}\nWhat is x - y?"),
        *(
            (f"{BODY}\nWhat is {first}?", f"{BODY}\nWhat is {second}?")
            for first, second in [
                ("5!", "5"),
                ("Co", "CO"),
                ("5", "5%"),
                ("5", "√5"),
                ("f'(x)", "f(x)"),
                ("|x|", "x"),
                ("[1,2)", "(1,2)"),
                ("2.3", "2³"),
                ("2.3", "2:3"),
                ("(a+b)*c", "a+b*c"),
            ]
        ),
        (f"{BODY}\nWrite it in C++.", f"{BODY}\nWrite it in C#."),
        (f"{BODY}\nUser: Book for 3 May 2024.", f"{BODY}\nUser: Book for 9 June 2024."),
        (f"{BODY}\nUser:\nOrder 12", f"{BODY}\nUser:\nOrder 13"),
        (f"{BODY}\nExplain your privacy policy.", f"{BODY}\nExplain your cookie policy."),
        (f"{BODY}\nWho won?\n© 2020 Quiz Ltd", f"{BODY}\nWho lost?\n© 2021 Quiz Ltd"),
        (f"{BODY}\nWho won?", f"{with_typos(BODY, 300)}\nWho lost?"),
        (f"{BODY}\nWho won the cup?", f"{with_typos(BODY, 100, 300, 450)}\nHow many people came to watch it?"),
        (chat("Cancel order 12."), chat("Cancel order 13.")),
        (f"Translate to French\n{BODY}", f"Translate to German\n{BODY}"),
        (f"{BODY}\nThe path M 1,2 L 3,4 draws a\nline", f"{BODY}\nThe path M 5,6 L 7,8 draws a\nline"),
        (f"{BODY} Median of 1 2 or 3 4 5", f"{BODY} Median of 6 7 and 8 9 10"),
        (f"Summarize\n{BODY}", f"Paraphrase\n{BODY}"),
        (f"{BODY}\n\nCancel order 12\n\nDone.", f"{BODY}\n\nCancel order 21\n\nDone."),
        (f"{BODY}\n\nBook a room for 2024-05-01\n\nDone.", f"{BODY}\n\nBook a room for 2024-07-19\n\nDone."),
        (f"{BODY}\n\nI need a car on 3 May 2024.", f"{BODY}\n\nI need a car on 9 June 2024."),
        (f'{BODY}\n\nrent({{"day": "2024-05-01"}})\n\n{MORE}', f'{BODY}\n\nrent({{"day": "2024-07-19"}})\n\n{MORE}'),
        (f"{BODY}\n\nName the colour of the door.\n\n{MORE}", f"{BODY}\n\nName the servants.\n\n{MORE}"),
        (f"{BODY}\n\nCompute 17 * 23\n\n{MORE}", f"{BODY}\n\nCompute 19 * 23\n\n{MORE}"),
        (f"{BODY}\n\nA flight to Paris.\n\n{MORE}", f"{BODY}\n\nA flight to Rome.\n\n{MORE}"),
        (f"{BODY}\nWho won?\nDenver Broncos", f"{BODY}\nWho won?\nDenver Bro"),
        (f"{BODY}\nTom | father | Ann", f"{BODY}\nYork | located in | England"),
        (f"{BODY}\ngold > iron > tin", f"{BODY}\nwhale > horse > mouse"),
        (f"{BODY}\nNumber: 17\nDivisors: 2", f"{BODY}\nNumber: 28\nDivisors: 6"),
        (f"{BODY}\n12 km\n12000 m", f"{BODY}\n7 kg\n7000 g"),
        (f'{BODY}\n<tool name="search" q="red cats"/>', f'{BODY}\n<tool name="weather" q="old Rome"/>'),
        (f"{BODY}\nTags: sea, whales", f"{BODY}\nTags: law, money"),
        (f"{BODY}\nTags: sea, whales, ships", f"{BODY}\nTags: sea, ships"),
        (f"{BODY}\nTags: news | sport | home", f"{BODY}\nTags: news | crime | home"),
        (f"{BODY}\nTags:\nnews", f"{BODY}\nTags:\nblog"),
        (f"{BODY} Tags: sea", f"{BODY} Tags: law"),
        (f"{BODY}\nAuthor: Jane Austen", f"{BODY}\nAuthor: Herman Melville"),
        (f"{BODY}\n**Author:** Austen, 3 May 1811", f"{BODY}\n**Author:** Melville, 3 May 1811"),
        (f"Author: Austen\n{BODY}", f"Author: Melville\n{BODY}"),
        (json.dumps({"text": BODY, "author": "Austen"}), json.dumps({"text": BODY, "author": "Melville"})),
        (f"{BODY}\nWritten by Austen", f"{BODY}\nWritten by Melville"),
        (f"By Jane Austen\n{BODY}", f"By Herman Melville\n{BODY}"),
        (f"{BODY}\nFiled under whales", f"{BODY}\nFiled under money"),
        (f"{BODY}\nSource: Reuters", f"{BODY}\nSource: Xinhua"),
        (f"{BODY}\n作者：鲁迅", f"{BODY}\n作者：老舍"),
        (f"{BODY}\nCategory: Books » Novels » Old", f"{BODY}\nCategory: Books » Poems » Old"),
        (f"{BODY}\nComment: 5 stars from me", f"{BODY}\nComment: 2 stars from me"),
    ],
    ids=lambda text: text.replace(BODY, "…").replace(MORE, "…")[-30:],
)
def test_another_question_is_kept_within_and_across_sources(first, second, monkeypatch):
    assert not dropped([first, second])
    assert not dropped([first], earlier_source=[second])
    monkeypatch.setattr(differences.Comparison, "is_copy", lambda _: True)
    assert dropped([first, second]) == {1: 0}, "their signatures alone should not tell these apart"


def test_a_question_that_quotes_its_passage_is_kept_and_the_bare_passage_is_not():
    asked = f"{' '.join(BODY.split()[200:210])}\n{BODY}\n{' '.join(BODY.split()[210:213])}"
    assert (dropped([BODY, asked]), dropped([asked, BODY])) == ({}, {1: 0})


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (BODY, textwrap.fill(BODY, 50).upper().replace("\n", "\r\n")),
        (BODY, textwrap.fill(with_typos(BODY, 20, 200, 400), 50)),
        (BODY, with_typos(BODY, 3)),
        (BODY, with_typos(BODY, 0, 2, 4, 300, 599)),
        (BODY, f"<html>\n<body>\n{BODY}\n</body>\n</html>"),
        (f"{BODY}\n{MORE}", f"{MORE}\n{BODY}"),
        (f"{BODY}\nWho won the final?", f"{with_typos(BODY, 100, 300, 450)}\nWho won the final?"),
        (f"Monday, 3 May 2021\n{BODY}", f"Friday, 17 June 2022\n{BODY}"),
        (f"{BODY} Saved on 2021-05-03 at 10:15.", f"{BODY} Saved on 2022-06-17 at 08:40."),
        (f"2021年5月3日\n{BODY}", f"2022年6月17日\n{BODY}\n版权所有 晚报社"),
        (BODY, f"The Evening Reader\nHome | World | Local sport\n{BODY}\nAbout us\nContact\n© The Reader Ltd."),
        (BODY, f"{BODY} Copyright 2021 Old Mill Press. All rights reserved."),
        (BODY, f"{BODY}\nhttps://example.org/story?id=12\nWe use cookies to improve this site."),
        (f"{BODY}\nSource: https://a.org/one", f"{BODY}\nSource: https://b.org/two"),
        (f"{BODY}\nAuthor: Austen\nUpdated: 3 May 2021", f"{BODY}\nAuthor: Austen\nUpdated: 9 June 2022"),
        (f"{BODY}\nPosted by Ann on 3 May 2021", f"{BODY}\nPosted by Ann on 9 June 2022"),
        (f"{BODY}\nFollow us: Mastodon", f"{BODY}\nFollow us: Facebook"),
        (f"{BODY}\nViews: 17 Comments: 2", f"{BODY}\nViews: 19 Comments: 3"),
        (f"{BODY}\nViews: 17", f"{BODY}\nViews: 1,204"),
        (f"{BODY}\n阅读 17", f"{BODY}\n阅读 1204"),
        (BODY, f"Books » Novels » Old ones\n{BODY}"),
        (f"{BODY}\nIt ended well. [post 12]", f"{BODY}\nIt ended well. [id 83742]"),
        (f"{BODY}\n    size = 12\n{MORE}", f"{BODY}\n    size = 16\n{MORE}"),
        (f"{BODY}\nAdvertisement\n{MORE}", f"{BODY}\nSponsored links\n{MORE}"),
    ],
    ids=lambda text: text.replace(BODY, "…").replace(MORE, "…")[-30:],
)
def test_a_near_copy_is_dropped_within_and_across_sources(first, second):
    assert dropped([first, second]) == {1: 0}
    assert dropped([first], earlier_source=[second]) == {0: 0}


def test_a_copy_in_turkish_capitals_is_dropped():
    page = BODY.lower().replace("a", "ı")
    assert dropped([page, page.replace("i", "İ").upper()]) == {1: 0}


def test_a_copy_that_was_cut_in_the_middle_of_a_word_is_dropped():
    page = BODY.replace(". ", ".\n")
    assert dropped([page, f"{page[:-99]}..."]) == {1: 0}


def exchanges(count):
    return [f"{BODY}\n\nPlease cancel order {n}.\n\nOrder {n} is cancelled." for n in range(count)]


@pytest.mark.parametrize(("part_size", "run_bytes"), [(1000, 1 << 20), (23, 2000)])
def test_copies_are_found_among_many_exchanges_under_one_prompt(part_size, run_bytes, monkeypatch):
    monkeypatch.setattr(sorting, "RUN_BYTES", run_bytes)
    texts = exchanges(100)
    copies = [texts[7], texts[30].upper(), with_typos(texts[55], 300), f"{texts[80]}\n© 2024 Help Desk"]
    assert dropped([*texts, *copies], part_size=part_size) == {100: 7, 101: 30, 102: 55, 103: 80}
    assert dropped([*copies, *exchanges(110)[100:]], texts, part_size) == {0: 7, 1: 30, 2: 55, 3: 80}


@pytest.mark.parametrize(
    "make", [exchanges, lambda count: [f"{BODY}\nViews: {n}" for n in range(count)]], ids=["exchanges", "copies"]
)
def test_comparisons_grow_with_the_documents_and_not_with_their_square(make, monkeypatch):
    pairs = []
    edits_of = differences.edits_of
    monkeypatch.setattr(differences, "edits_of", lambda *pair: pairs.append(pair) or edits_of(*pair))
    dropped(make(400))
    assert 399 <= len(pairs) < 10 * 400


def test_texts_without_words():
    assert dropped(["", "!", "", "?", " ! ", "", ""]) == {2: 0, 4: 1, 5: 0, 6: 0}


@settings(derandomize=True, deadline=None, max_examples=200)
@given(*[st.lists(st.integers(0, 2), max_size=40)] * 2)
def test_matched_words_are_equal_and_none_is_matched_twice(later, earlier):
    matches = alignment.match_words(np.array(later, np.uint64), np.array(earlier, np.uint64)).tolist()
    matched = [(word, match) for word, match in zip(later, matches, strict=True) if match != alignment.NEW]
    assert all(word == earlier[match] for word, match in matched)
    assert len({match for _, match in matched}) == len(matched)


@pytest.mark.slow
@needs_data
def test_real_questions_and_traces_are_kept_and_real_pages_merge():
    assert all(lost <= 1 for lost, _ in (near_copies.questions(DATA) | near_copies.traces(DATA)).values())
    assert all(merged >= 0.98 * count for merged, count in near_copies.pages(DATA).values())


@pytest.mark.parametrize(
    ("first", "second"), [("(a+b)!", "( a + b ) !"), ("(5%)", "（5％）"), ("$x$", r"\(x\)"), ("2^3", "2³")]
)
def test_another_spelling_of_a_formula_is_a_copy(first, second):
    assert dropped([f"{BODY}\nWhat is {first}?", f"{BODY}\nWhat is {second}?"]) == {1: 0}
