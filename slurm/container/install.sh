#!/bin/bash
# Installs midtrain from a checkout into NVIDIA's PyTorch image, and keeps that image's torch, which its
# Transformer Engine and Apex were built against. Its version is a pre-release, which our own range would replace.
set -euo pipefail
cd "$1"
torch=$(python -c 'from importlib.metadata import version; print(version("torch"))')
python - >/tmp/midtrain-requirements.txt <<'PYTHON'
import tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
wanted = project["dependencies"] + project["optional-dependencies"]["s3"] + project["optional-dependencies"]["wandb"]
print(*(line for line in wanted if not line.startswith("torch")), sep="\n")
PYTHON
echo "torch==$torch" >/tmp/midtrain-constraints.txt
PIP_CONSTRAINT=/tmp/midtrain-constraints.txt python -m pip install --no-cache-dir -r /tmp/midtrain-requirements.txt
python -m pip install --no-cache-dir --no-deps .
[[ $(python -c 'from importlib.metadata import version; print(version("torch"))') == "$torch" ]]
python -c 'import megatron.core'
