import re
import shutil

import pytest

from tests.midtrain.test_experiments import SCREEN, TUNE, with_candidates
from tests.support.corpus import write_documents

MARKUP = "<img src=x onerror=\"document.title='ran'\"> | [a](b) </table><script>document.title='ran'</script>"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_in_a_browser_and_the_model_card(project):
    from playwright.sync_api import sync_playwright

    lab, long = with_candidates(project), [list(range(100, 140))] * 2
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
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(address := (lab.work / "report.html").as_uri())
        text, captions = page.inner_text("body"), " ".join(page.locator("figcaption").all_inner_texts())
        assert (requests, complaints, page.title()) == ([address], [], "work: midtrain report")
        assert (
            MARKUP in text and "long/<b onclick=x>long" in text and not page.locator("img, script, b[onclick]").count()
        )
        assert page.locator("h2").all_inner_texts() == [
            "Decisions",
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
            "loss by source",
            "by position",
        ):
            assert figure in captions
        assert page.locator(".verdicts .tag").count() == 5 and "contaminated\t−1" in text
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400

    card = (lab.stage("ramp") / "hf" / "README.md").read_text()
    (row,) = [line for line in card.splitlines() if line.startswith("| useful")]
    assert row.startswith("| useful | 256 | &lt;img") and "math/test (1 documents removed)" in row
    assert len(re.findall(r"(?<!\\)\|", row)) == 7 and "<" not in card and str(lab.folder.parent) not in card
