"""A stage that starts from a greedy soup."""

import pytest

from megatron_ext.checkpoint.identify import open_checkpoint

SPOILT = {"tokens": 256, "lr": {"peak": 1.0}, "mix": {"code": 1}}


@pytest.mark.slow
@pytest.mark.parametrize(("ingredients", "adam_step"), [(["spoilt", "base"], 1), (["spoilt", "anneal"], 5)])
def test_it_keeps_the_moments_of_the_ingredient_that_was_used_if_there_are_any(project, ingredients, adam_step):
    after = {"from": "best", "tokens": 128, "mix": {"web": 1}}
    stages = {"spoilt": SPOILT, "best": {"soup": ingredients, "select": "greedy"}, "after": after}
    project.change(stages=stages, data={"holdout_tokens": 200}).run("after")
    assert [
        ingredient["weight"] for ingredient in open_checkpoint(project.stage("best") / "hf").record["ingredients"]
    ] == [0, 1]
    assert open_checkpoint(project.stage("after") / "checkpoints/step-1").record["adam_step"] == adam_step
    assert "Nothing to do" in project.run("after")
