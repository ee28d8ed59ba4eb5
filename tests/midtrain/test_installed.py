import ast
import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from midtrain_common.installation import OWN_PACKAGES

ROOT = Path(__file__).parents[2]


def midtrain(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "midtrain", *arguments], capture_output=True, text=True, **options)


def test_a_mistake_gets_one_message_and_no_traceback(tmp_path):
    result = midtrain("plan", "quickstart", "--set", "train.seq_length=[bold]", cwd=tmp_path, timeout=60)
    assert (result.returncode, result.stderr) == (
        1,
        "Error: train: unknown key 'seq_length'. Did you mean 'seq_len'?\n",
    )


def test_a_package_hidden_by_another_of_its_name_is_named(tmp_path):
    (tmp_path / "evals.py").touch()
    result = midtrain("--help", env=os.environ | {"PYTHONPATH": str(tmp_path)}, cwd="/", timeout=60)
    assert result.returncode == 1
    assert result.stderr.startswith(f"Error: {tmp_path}/evals.py hides midtrain's package 'evals'.")


def test_every_imported_library_is_declared():
    def canonical(requirement):
        return re.sub(r"[_.]", "-", re.match(r"[\w.-]+", requirement)[0]).lower()

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = set(map(canonical, project["dependencies"] + project["optional-dependencies"]["wandb"]))
    imported = set()
    for path in (path for package in OWN_PACKAGES for path in (ROOT / package).rglob("*.py")):
        if path.name == "vllm_runner.py":
            continue  # It runs under the user's interpreter, whose vLLM cannot be installed beside our pins.
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    distributions = packages_distributions()
    libraries = imported - set(OWN_PACKAGES) - sys.stdlib_module_names
    # Users add these GPU kernels for their own CUDA, and midtrain imports them only where they are installed.
    libraries -= {"fla", "transformer_engine", "cudnn", "flash_attn", "flash_attn_interface"}
    assert "torch" in libraries
    assert [name for name in libraries if not declared & set(map(canonical, distributions[name]))] == []


def test_plan_and_prepare_load_no_torch_and_no_stray_module(tmp_path):
    for package in ("evals", "recipes", "slurm", "data_prep"):
        (tmp_path / f"{package}.py").write_text("raise SystemExit('the stray module was imported')")
    for command in ("prepare", "plan"):
        arguments = [sys.executable, "-X", "importtime", "-m", "midtrain", command, "quickstart"]
        result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=120, check=True)
        assert "numpy" in result.stderr and " torch\n" not in result.stderr


@pytest.mark.slow
def test_quickstart_from_a_wheel(tmp_path):
    uv = ROOT / ".bootstrap/bin/uv"
    site = tmp_path / "site"
    subprocess.run([uv, "build", "-q", "--wheel", "--out-dir", tmp_path, ROOT], check=True, timeout=300)
    wheel = next(tmp_path.glob("*.whl"))
    install = [uv, "pip", "install", "-q", "--python", sys.executable, "--no-deps", "--target", site, wheel]
    subprocess.run(install, check=True, timeout=300)
    # Run from there, the wheel's packages come before the checkout's.
    result = midtrain("run", "quickstart", cwd=site, timeout=800)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1] == f"The report is {site}/runs/quickstart/report.html"
    stages = site / "runs/quickstart/stages"
    math = {
        path.parent.name: json.loads(path.read_text())["heldout_loss"]["math"] for path in stages.glob("*/evals.json")
    }
    assert max(math["anneal-seed1"], math["anneal-seed2"], math["merged"], math["long"]) < math["pretrain"] - 2
