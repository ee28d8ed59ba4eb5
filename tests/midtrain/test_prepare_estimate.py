"""What `plan` says that `prepare` will cost."""

import gzip
from pathlib import Path

import pytest

from midtrain.graph.data_estimates import DEDUP_RATE, TOKENIZING_RATE


def test_plan_estimates_each_source_until_it_is_prepared(project):
    web = Path(project.recipe["sources"]["web"]["files"])
    megabytes = web.stat().st_size / 1e6
    packed = project.folder / "packed.jsonl.gz"
    packed.write_bytes(gzip.compress(web.read_bytes()))
    project.change(
        sources={
            "deduplicated": {"files": str(web), "dedup": "near"},
            "capped": {"files": str(web), "max_tokens": 100},
            "packed": {"files": str(packed)},
            "absent": {"files": str(project.folder / "absent.jsonl")},
        }
    )
    costs = project.json("plan")["prepare"]
    assert set(costs) == {"web", "math", "code", "deduplicated", "capped", "packed"}
    assert costs["web"]["cpu_hours"] * 3600 == pytest.approx(megabytes / TOKENIZING_RATE)
    extra_hours = costs["deduplicated"]["cpu_hours"] - costs["web"]["cpu_hours"]
    assert extra_hours * 3600 == pytest.approx(megabytes / DEDUP_RATE)
    assert costs["deduplicated"]["disk"] > costs["web"]["disk"] > costs["capped"]["disk"]
    assert costs["capped"]["text_bytes"] == 400
    assert costs["packed"]["text_bytes"] > packed.stat().st_size
    assert "Estimated cost of prepare" in project.command("plan")

    project.recipe["sources"] = {name: project.recipe["sources"][name] for name in ("web", "math")}
    project.command("prepare")
    plan = project.json("plan")
    assert plan["prepare"] == {}
    assert plan["shard_bytes"] == sum(path.stat().st_size for path in project.work.glob("data/*/*/train-*.bin"))


def test_a_step_of_unknown_speed_is_named_and_not_guessed(project):
    (project.folder / "mine.py").write_text("def keep(document):\n    return document\n")
    project.change(sources={"web": {"steps": [{"python": {"file": f"{project.folder}/mine.py", "function": "keep"}}]}})
    assert project.json("plan")["prepare"]["web"]["not_counted"] == ["python"]
