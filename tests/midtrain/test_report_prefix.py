"""The report's remark on a source whose documents share a long opening."""

from tests.support.corpus import write_jsonl


def test_the_report_gives_the_share_of_a_repeated_prefix_as_text(project):
    opening = "<script>You are an agent of an airline, and follow its policy in every reply.</script> " * 3
    rows = [{"text": f"{opening}Booking {number} is {'very ' * (number % 7)}late."} for number in range(300)]
    project.recipe = {
        "workdir": str(project.work),
        "tokenizer": {"train": ["traces"], "vocab": 300},
        "sources": {"traces": {"files": str(write_jsonl(project.folder / "traces.jsonl", rows))}},
        "data": {"holdout_tokens": 0},
    }
    project.command("prepare")
    project.command("report")
    page = (project.work / "report.html").read_text()
    assert "of its tokens are one repeated prefix: 300 documents start with the same" in page
    assert "<q>&lt;script&gt;You are an agent" in page
