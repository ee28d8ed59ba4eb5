"""The checks of `make gpu`, in miniature, so that they keep up with the code that they call."""

import json
import time

import pytest

from benchmarks.gpu.__main__ import CHECKS, run_check
from benchmarks.gpu.check import Check, NotRun, Options
from benchmarks.gpu.layouts import compared
from benchmarks.gpu.packages import UNUSED, missing_from, requirements

SAMPLE = {
    "layouts-bf16": "bf16 tensor$",
    "step-olmo2-web": "default",
    "fp8-loss": "",
    "memory": "olmo3$",
    "stage": "",
    "attention": "torch",
}
THE_REST = {"screen": "", "families": "hybrid", "layouts-fp8": "virtual|alone|recompute|fp8 data"}


def results(name, only, folder, pools):
    options = Options(folder, folder, folder, is_miniature=True, only=only)
    run_check(name, options, {(count, ()): pools[count] for count in (1, 2)})
    return json.loads((folder / f"{name}.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "only"),
    [*SAMPLE.items(), *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in THE_REST.items())],
)
def test_a_miniature_passes_and_writes_its_figures(name, only, tmp_path, pools):
    written = results(name, only, tmp_path, pools)
    assert {case["status"] for case in written["cases"].values()} == {"passed"}, written["cases"]
    if name.startswith(("layouts", "families")):
        assert any(case["ranks"] == 2 and case["differences"] for case in written["cases"].values())
    elif name == "attention":
        assert len(written["cases"]["torch"]["outcomes"]) == 5
    else:
        assert written["aims"] and all(aim["met"] is None for aim in written["aims"].values())


def test_a_case_that_fails_or_cannot_run_is_recorded_and_the_next_one_runs(tmp_path):
    def absent():
        raise NotRun("no card")

    check = Check("trial", Options(tmp_path, tmp_path, tmp_path, seconds=1), tmp_path, {})
    cases = {"raises": lambda: 1 / 0, "wrong": lambda: {"fault": "off"}, "absent": absent, "sound": lambda: {"ms": 3}}
    for name, measure in (cases | {"hangs": lambda: time.sleep(60), "late": dict}).items():
        check.case(name, measure)
    statuses = [case["status"] for case in json.loads((tmp_path / "trial.json").read_text())["cases"].values()]
    assert statuses == ["failed", "failed", "not run", "passed", "failed", "not run"]


@pytest.mark.parametrize("change", [{"loss": [5.0, 4.1]}, {"loss": [5.0, float("nan")]}, {"grad_norm": 2.0}])
def test_a_layout_that_disagrees_with_one_rank_fails(change):
    one_rank = {"loss": [5.0, 4.0], "grad_norm": 1.0}
    assert not compared(one_rank, one_rank, "bf16")["fault"]
    assert next(iter(change)) in compared(one_rank | change, one_rank, "bf16")["fault"]


def test_the_bundle_holds_what_the_host_lacks_or_has_too_old():
    everything = dict.fromkeys(missing_from({}))
    assert len(everything) > len(requirements()) and not UNUSED & everything.keys()
    host = {name: None for name in everything if name not in ("webdataset", "braceexpand")}
    assert missing_from(host | {"isal": "1.0", "xxhash": "99"}) == ["braceexpand", "isal", "webdataset"]


def test_the_manual_names_every_check(pytestconfig):
    manual = (pytestconfig.rootpath / "docs/gpu.md").read_text()
    assert [name for name in CHECKS if f"`{name}`" not in manual] == []
