import math
import re
import shutil
from dataclasses import replace

import pytest

from data_prep.shards.manifest import BenchmarkCoverage
from evals.report import charts, run_charts
from evals.report.data import GateRow, LineageRow, LoggedCurves, ReportData, SourceSummary, TrainingCurves
from evals.report.page import render_report
from evals.report.score_tables import detail_tables, score_columns
from evals.stats.records import (
    FitQuality,
    Forgetting,
    GuardCheck,
    ProbeResult,
    Proposal,
    SavedDecisions,
    TargetGain,
    Verdict,
)
from megatron_ext.checkpoint.model_card import SCORES_END, SCORES_START
from recipes.schema.sources import Source
from tests.midtrain.test_experiments import SCREEN, TUNE, with_candidates
from tests.support.corpus import build_from, write_documents

MARKUP = "<img src=x onerror=\"document.title='ran'\"> | [a](b) </table><script>document.title='ran'</script>"

PROBE_CELLS = [
    {"task": "needle", "length": 2000, "depth": depth, "accuracy": accuracy, "loss": 1.0, "gain": gain}
    for depth, accuracy, gain in ((0.0, 1.0, 2.0), (1.0, 0.5, 1.0))
]
SCORES = {
    "heldout_loss": {"web": 3.25},
    "heldout_bits_per_byte": {"web": 1.1},
    "model": {},
    "capabilities": {
        "math": {
            "loss": 2.0,
            "bits_per_byte": 0.7,
            "tasks": {"gsm8k": {"score": 0.25, "truncated": 3}, "aime": {"score": 0.0, "truncated": 0}},
            "pass_at_k": {"k": 8, "score": 0.5},
            "commands": {"dpo": {"score": -1.5}},
        },
        "long": {
            "by_position": {"edges": [0, 8, 16], "loss": [3.0, 2.0], "cut_to": 4, "cut_loss": [3.1, 2.9]},
            "probes": {"accuracy": 0.75, "cells": PROBE_CELLS},
        },
    },
}


def test_each_kind_of_measurement_has_its_columns_and_tables():
    assert score_columns(SCORES) == {
        "math loss": 2.0,
        "math bits per byte": 0.7,
        "math gsm8k": 0.25,
        "math gsm8k, prompts cut": 3,
        "math aime": 0.0,
        "math pass@8": 0.5,
        "math dpo": -1.5,
        "long probes": 0.75,
    }
    by_position, probes = detail_tables({"base": SCORES, "unscored": SCORES | {"capabilities": {}}})
    assert by_position.header == ["", "8", "16"]
    assert by_position.rows == [["base", "3.000", "2.000"], ["  cut to 4", "3.100", "2.900"]]
    assert (probes.header, probes.rows) == (["", "length", "needle"], [["base", "2,000", "75% (+1.50)"]])


def sweep_arm(start, share, gain, forgetting):
    noise = {"value": 1, "control": 1, "by_seed": [], "control_by_seed": [], "seed_sd": None, "item_se": None}
    target = TargetGain(capability="math", reading="loss", gain=gain, interval=(gain - 0.01, gain + 0.01), **noise)
    guard = Forgetting(capability="web", reading="loss", forgetting=forgetting, tolerance=0.02, interval=None, **noise)
    facts = {"data": "gsm", "start": start, "share": share, "seeds": [1, 2], "against": "anchor", "judged_after": None}
    return Verdict(verdict="keep", reasons=["it gains"], targets=[target], guards=[guard], contamination=[], **facts)


SWEEP = {
    "late": sweep_arm("100%", 0.5, 0.1, -0.01),
    "early": sweep_arm("20%", 0.5, 0.2, 0.04),
    "pure": sweep_arm("20%", 1.0, 0.9, 0.5),
}


def test_a_heat_map_is_blue_where_an_arm_is_better_and_is_scaled_without_the_pure_arm():
    gains, forgetting = charts.heat_maps(SWEEP)
    assert (gains.title, gains.starts, gains.shares) == ("gsm: gain in math loss", ["20%", "100%"], [0.5, 1.0])
    assert gains.colour(gains.cells["20%", 0.5]) == "rgba(0,114,178,0.65)"
    assert forgetting.colour(forgetting.cells["20%", 0.5]) == "rgba(213,94,0,0.65)"
    assert forgetting.colour(forgetting.cells["100%", 0.5]) == "rgba(0,114,178,0.16)"


def curves_of(by_source, tokens_before=0):
    """A run in which each source's share, training loss and held-out loss all follow its line."""
    line = next(iter(by_source.values()))
    held_out = {name: {"": points} for name, points in by_source.items()}
    logged = LoggedCurves(line, line, by_source, [], held_out, {"math loss": {"": line}})
    return TrainingCurves(512, 10, tokens_before, by_source, by_source, logged, [], [])


def test_of_thirty_sources_the_best_and_the_worst_are_in_colour_and_each_has_its_own_charts():
    run = curves_of({f"s{number}": [[0, 5 - number], [512, 5 - number + (number - 15) / 100]] for number in range(30)})
    series = run_charts.held_out_changes(run).series
    assert [line.name for line in series if not line.is_faint] == [f"s{n}" for n in (0, 1, 2, 3, 26, 27, 28, 29)]
    assert (
        len(series) == 30 == sum(bool(row.share and row.loss and row.held_out) for row in run_charts.source_rows(run))
    )


def test_a_branch_is_drawn_from_where_it_leaves_its_parent():
    runs = {"main": curves_of({"web": [[256, 2], [512, 1]]}), "decay": curves_of({"web": [[0, 2], [512, 0]]}, 2560)}
    for chart in run_charts.lineage_charts(runs):
        main, decay = (line.polyline.split() for line in chart.series)
        assert main[0] == decay[0] and chart.frame.x.high == 2560 + 5120


def test_a_loss_that_is_not_finite_is_left_out_of_its_chart():
    for chart in run_charts.main_charts(curves_of({"web": [[1, 2], [2, 3], [3, math.nan], [4, math.inf]]})):
        assert len(chart.series[0].polyline.split()) == 2 and chart.frame.y.ticks()


@pytest.fixture
def report(tmp_path, tokenizer):
    metric = {"capability": "web", "reading": "loss"}
    fit = FitQuality(runs=9, held_out_error=0.5, spread=0.1, **metric)
    mix = {"mix": {"a": 1}, "uniform": {"a": 0.5, "b": 0.5}, "predicted_gain_over_uniform": 0.1, "at_their_limit": []}
    losses = {"target_loss": 1.25, "anchor_loss": None, "anchor_loss_before": 2.0, "gradient_cosine": 0.1}
    decisions = SavedDecisions(
        verdicts={"timing": SWEEP},
        proposals={"search": Proposal(by="loss", for_tokens=9, dropped=["b"], fits=[fit], **mix)},
        probes={"tune": {"main": ProbeResult(pass_at_k={"math": {"k": 8, "score": 0.5, "pass@1": 0.2}}, **losses)}},
        guards={"main": [GuardCheck(against="base", forgetting=0.3, tolerance=0.02, holds=False, **metric)]},
    )
    manifest = build_from(tmp_path / "web", tokenizer, [[1, 2, 3], [4, 5, 6]]).manifest
    coverage = BenchmarkCoverage(items=1319, too_short=4, unprotected=3, short_answers=0)
    manifest = manifest.model_copy(update={"benchmarks": {"gsm8k": coverage}, "benchmark_overlap": {"gsm8k": 7}})
    return ReportData(
        title="work",
        remarks=[],
        waiting={},
        decisions=decisions,
        outdated={},
        gates=[GateRow("main", "math loss", "failed", "2.5", "at most 2")],
        alerts=["'main' did not pass its gate"],
        models={"base": SCORES},
        curves={"main": curves_of({"web": [[0, 0.25], [512, 0.75]]})},
        sources={"web": SourceSummary(manifest, Source(files="web.jsonl", license=MARKUP))},
        exposure=["main read a scored document"],
        lineage=[LineageRow("main", "training", "base", 512, "done")],
    )


def test_the_page_shows_every_part_of_its_data_and_escapes_it(report):
    page = render_report(report)
    text = " ".join(re.sub("<[^>]*>", " ", page).split())
    for part in (
        "+0.200 [+0.190, +0.210] math loss",
        "+0.040 [noise unknown] web loss, with 0.02 allowed",
        "forgetting in web loss gain in math loss",
        "b 0.0% 50.0% dropped by the screen",
        "so do not trust it",
        "main 1.250 2.000 0.100 math: 50.0% at 8, 20.0% at 1",
        "main base web loss +0.300 0.02 broken",
        "main math loss 2.5 at most 2 failed",
        "did not pass its gate",
        "web base 3.250",
        "long: loss by position",
        "read 2 kept 2",
        "gsm8k 1,319 3 7 of web",
        "main read a scored document",
        "main training base 512 done",
    ):
        assert part in text
    assert "Licence: &lt;img" in page and "<img" not in page and "<script" not in page


def test_the_page_shows_no_credentials_of_an_origin(report):
    source = Source(files="web.jsonl", origin="https://ann:hunter2@example.org/web.tar?X-Amz-Signature=abc123")
    page = render_report(replace(report, sources={"web": SourceSummary(report.sources["web"].manifest, source)}))
    assert "From https://example.org/web.tar." in page and "hunter2" not in page and "abc123" not in page


def test_an_outdated_decision_stays_on_the_page_with_its_reason(report):
    waiting = {"timing": "'late' has not finished.", "search": "no run is done.", "screen": "it has not begun."}
    outdated = {name: f"evals.{name} was added." for name in ("timing", "search", "tune", "main")}
    page = render_report(replace(report, waiting=waiting, outdated=outdated))
    assert page.count("No decision yet") == 1 and "it gains" in page and "The proposed mix" in page
    assert all(reason in page for reason in outdated.values()) and "proposal.yaml" not in page


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_in_a_browser_and_the_model_card(project):
    from playwright.sync_api import sync_playwright

    lab = with_candidates(project)
    long = [list(range(100, 140))] * 2
    stages = {
        "trunk": {"tokens": 512, "mix": {"web": 1}},
        "ramp": {"from": "trunk", "tokens": 512, "mix": {"0%": {"web": 1}, "100%": {"useful": 1}}},
        "screen": SCREEN | {"tokens": 256, "seeds": [1, 2]},
        "timing": {"sweep": {"data": "useful", "starts": ["25%", "50%"], "shares": 0.5}, "from": "trunk"},
        "tune": TUNE | {"from": "ramp"},
    }
    odd_file = write_documents(lab.folder / "<b onclick=x>long.jsonl", long)
    lab.change(stages=stages, sources={"useful": {"license": MARKUP, "origin": MARKUP}})
    lab.change(
        evals={"long": {"loss": [{"files": str(odd_file)}], "by_position": {"text": "web", "length": 16, "bins": 4}}}
    )
    assert lab.run().rstrip().endswith(f"The report is {lab.work / 'report.html'}")

    with sync_playwright() as driver:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
        page = (
            driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
            .new_context(offline=True)
            .new_page()
        )
        requests = []
        complaints = []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(address := (lab.work / "report.html").as_uri())
        text = page.inner_text("body")
        captions = " ".join(page.locator("figcaption").all_inner_texts())
        assert (requests, complaints, page.title()) == ([address], [], "work: midtrain report")
        assert (
            MARKUP in text and "long/<b onclick=x>long" in text and not page.locator("img, script, b[onclick]").count()
        )
        assert page.locator("h2").all_inner_texts() == [
            "Decisions",
            "Signal and noise",
            "Scores",
            "Training",
            "Data",
            "Contamination",
            "Lineage",
        ]
        for figure in (
            "by start and share",
            "Gain against forgetting",
            "as planned",
            "Learning rate",
            "Training loss",
            "by position",
        ):
            assert figure in captions
        assert page.locator(".verdicts .tag").count() == 5 and "contaminated\t−1" in text
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400

    card = (lab.stage("ramp") / "hf" / "README.md").read_text()
    (row,) = [line for line in card.splitlines() if line.startswith("| useful")]
    assert row.startswith("| useful | 256 | &lt;img") and "math/test (1 documents removed)" in row
    assert len(re.findall(r"(?<!\\)\|", row)) == 7 and str(lab.folder.parent) not in card
    markup = [line for line in card.splitlines() if "<" in line and line not in (SCORES_START, SCORES_END)]
    assert [bool(re.fullmatch(r"<!-- [0-9a-f]+ -->", line)) for line in markup] == [True]
