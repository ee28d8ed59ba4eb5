import json

import pytest

from midtrain_common.errors import MidtrainError


def test_a_soup_of_stages_from_unrelated_bases_is_refused_by_plan(project):
    config = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "max_position_embeddings": 64}
    project.recipe |= {"tokenizer": project.recipe["base"], "base": {"init": config}}
    second = project.recipe["stages"]["anneal"] | {"from": "other"}
    project.change(bases={"other": {"init": config}}, stages={"second": second, "mean": {"soup": ["anneal", "second"]}})
    assert project.json("plan")["steps"]
    with pytest.raises(MidtrainError, match="anneal, second share no ancestor"):
        project.command("plan", "--set", "bases.other.init.initializer_range=0.1")


@pytest.mark.slow
def test_a_soup_of_the_base_and_a_stage_takes_the_recipes_end_of_document_token(project):
    project.change(tokenizer={"eod": "<|pad|>"}, stages={"mean": {"soup": ["base", "anneal"]}}).run()
    export = project.stage("mean") / "hf"
    assert json.loads((export / "config.json").read_text())["eos_token_id"] == 1002
    assert json.loads((export / "tokenizer_config.json").read_text())["eos_token"] == "<|pad|>"
    assert project.exported("mean") != project.exported("anneal")
