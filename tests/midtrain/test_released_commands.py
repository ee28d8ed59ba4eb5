"""`show`, `clean` and `prepared:` on a workdir of the first release."""

import pytest

from data_prep.parts.tokenize_task import TokenizeTask
from tests.midtrain.test_released_workdir import assert_finished_with_the_released_losses, released  # noqa: F401

pytestmark = pytest.mark.slow


def test_cleaning_before_and_after_the_upgrade_costs_nothing(released, monkeypatch):  # noqa: F811
    monkeypatch.setattr(TokenizeTask, "do", lambda task: pytest.fail(f"{task.output} is tokenized again"))
    kept = released.json("show", "math")
    assert [document["reason"] for document in released.json("show", "math", "--dropped")] == ["contaminated"]
    assert released.json("clean", "--yes")["paths"] == []
    released.command("prepare", "--procs", 1)
    assert {entry["kind"] for entry in released.json("clean", "--yes")["paths"]} <= {"index", "scan"}
    assert "Nothing to do" in released.command("prepare", "--procs", 1)
    assert released.json("show", "math") == kept and released.json("show", "math", "--dropped")[0]["text"]
    released.run()
    assert_finished_with_the_released_losses(released)


def test_another_workdir_reads_its_source_as_it_is(released):  # noqa: F811
    expected = released.json("show", "math", "--count", 1000)
    released.recipe = {
        "workdir": str(released.folder / "second"),
        "base": released.recipe["base"],
        "sources": {"math": {"prepared": str(released.work / "data/math")}},
    }
    released.command("prepare", "--procs", 1)
    assert released.json("show", "math", "--count", 1000) == expected
