"""A sweep from the revisions of a hub model, which a loopback server holds as the hub holds Pythia's."""

import json
import re

import numpy as np
import pytest

from midtrain_common.errors import MidtrainError
from tests.midtrain.fetching.test_pickled_weights import save_pickled
from tests.midtrain.test_experiments import read, with_candidates

pytestmark = pytest.mark.slow

RUN = {"tokens": 1024, "mix": {"web": 1}, "lr": {"warmup": "2 steps", "decay": "cosine"}}


def test_each_start_has_its_own_weights_control_and_row_of_the_heat_map(server, project):
    for step in (2, 5):
        save_pickled(server.root / f"models/owner/model/step{step}", seed=step)
    lab = with_candidates(project).change(
        base="owner/model@step5",
        bases={"early": "owner/model@step2"},
        train={"z_loss": 0},
        stages={
            "theirs": RUN | {"published": {"early": "step-2", "base": "step-5"}, "rewarmup": "2 steps"},
            "timing": {
                "from": "theirs",
                "sweep": {"data": "useful", "starts": ["step-2", "step-5"], "shares": "50%"},
                "seeds": [1, 2],
            },
            # References: the whole schedule, and an ordinary stage's first batch from each revision.
            "whole": RUN | {"from": "early", "seeds": [1]},
            "late": {"tokens": 256, "mix": {"web": 1}, "seeds": [1]},
        },
    )
    printed = lab.run()
    rates = [row["lr"] for row in lab.metrics("whole-seed1")]
    for taken, reference in ((2, "whole"), (5, "late")):
        control = lab.metrics(f"timing-control-step{taken}-seed1")
        arm = lab.metrics(f"timing-useful-step{taken}-share50-seed1")
        assert control[0]["loss"] == lab.metrics(f"{reference}-seed1")[0]["loss"]
        for rows in (control, arm):
            assert [row["lr"] for row in rows] == pytest.approx([rates[taken + 1] / 2, *rates[taken + 1 :]])
        sequences = 4 * (8 - taken)
        assert control[-1]["sequences"] == {"web": sequences}
        assert arm[-1]["sequences"] == {"web": sequences // 2, "useful": sequences // 2}

    def mean_loss(label):
        scores = [read(lab, f"timing-{label}-seed{seed}", "evals.json") for seed in (1, 2)]
        return np.mean([score["capabilities"]["math"]["loss_by_set"]["test"] for score in scores])

    controls = {"useful-step2-share50": 2, "useful-step5-share50": 5, "useful-step5-pure": 5}
    verdicts = read(lab, "timing")
    assert list(verdicts) == list(controls) and "against each start's control" in printed
    page = (lab.work / "report.html").read_text()
    heat_map = re.search(r'<table class="heat">.*?</table>', page, re.DOTALL)[0]
    assert re.findall(r"<tr><th>(step-\d)", heat_map) == ["step-2", "step-5"] and "its own start" in page
    for label, taken in controls.items():
        gain = mean_loss(f"control-step{taken}") - mean_loss(label)
        assert verdicts[label]["against"] == f"control-step{taken}"
        assert verdicts[label]["targets"][0]["gain"] == pytest.approx(gain) and f"{gain:+.3f}" in heat_map
    # The starts' models differ in every metric, which tells no arm from its own control.
    signals = {each["start"]: each["metrics"] for each in lab.json("report")["signal_to_noise"]}
    arms_by_start = {start: {each["arms"] for each in metrics} for start, metrics in signals.items()}
    assert arms_by_start == {"step-2": {2}, "step-5": {3}} and "timing, at step-5: signal and noise" in page
    planned = lab.command("plan", "--set", "stages.theirs.min_lr=1e-3")
    assert "cosine to 0, cut off at 0.001, rewarmup 2 steps" in planned
    record = json.loads((lab.stage("timing-control-step2-seed1") / "stage.json").read_text())
    assert record["definition"]["optimizer"]["state"] == "fresh"
    assert "Nothing to do" in lab.run() and "timing" in lab.command("status")

    # Finished branches are held to the anchor that they read, or a new arm would be compared with an old control.
    lab.change(stages={"theirs": {"mix": {"web": 1, "pairs": 1}}})
    with pytest.raises(MidtrainError, match="mix"):
        lab.run()
