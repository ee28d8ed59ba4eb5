import json
import sys

import pytest

from evals.measures.commands import CommandMeasure
from midtrain_common.errors import MidtrainError
from recipes.schema.measures import CommandConfig
from tests.support.models import save_awkward

PROBE = """
import json, sys
from safetensors.numpy import load_file
open(sys.argv[2], "a").write("ran\\n")
print("loading {the model}")
print(json.dumps({"reward": float(load_file(sys.argv[1] + "/model.safetensors")["model.norm.weight"][0])}, indent=1))
"""


def test_a_command_runs_once_for_each_model_and_again_when_weights_or_script_change(project, tmp_path):
    (script := tmp_path / "my probe.py").write_text(PROBE)
    calls = tmp_path / "calls"
    # The log's path is no argument of its own, or it would count as one of the command's files.
    run = [sys.executable, str(script), "{model}", f"{calls}?"]
    script.write_text(PROBE.replace("sys.argv[2]", "sys.argv[2][:-1]"))
    base = save_awkward(tmp_path / "base", "llama")
    project.change(base=str(base), evals={"rl": {"commands": [{"name": "dpo", "run": run, "metric": "reward"}]}})

    def rewards():
        scores = [json.loads((project.stage(name) / "evals.json").read_text()) for name in ("base", "anneal")]
        return [model["capabilities"]["rl"]["commands"]["dpo"]["score"] for model in scores], calls.read_text().count(
            "ran"
        )

    project.run()
    first, count = rewards()
    project.run()
    assert first[0] != first[1] and rewards() == (first, count) and count == 2
    script.write_text(script.read_text() + "\n")
    project.run()
    assert rewards() == (first, 4)
    save_awkward(base, "llama", seed=1)
    project.run("--restart", "anneal")
    assert not set(rewards()[0]) & set(first)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("print('done')", "should print a JSON object with a number under 'score'"),
        ("print('{\"score\": NaN}')", "should print a JSON object"),
        ("print('{\"score\": 1}'); exit(3)", "ended with status 3"),
        ('print(\'{"score": 1, "items": [0, 1]}\')', "not the mean of its 'items'"),
        ("import time; time.sleep(60)", "over its timeout"),
    ],
)
def test_a_command_that_gives_no_sound_score_is_an_error(tmp_path, code, message):
    command = CommandConfig(
        name="x", run=[sys.executable, "-c", code, "{model}"], timeout="1s" if "sleep" in code else "1min"
    )
    with pytest.raises(MidtrainError, match=message):
        CommandMeasure(command).run(tmp_path, tmp_path / "log")
