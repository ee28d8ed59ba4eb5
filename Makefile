# Needs only Python 3 and make. uv finds or fetches Python 3.12.
BIN := .venv/bin
UV := .bootstrap/bin/uv
# Files of tests run side by side, on a thread each.
WORKERS := 2
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile

.PHONY: install setup quickstart test lint test-quick test-slow test-exhaustive test-faults test-lowest test-image
.PHONY: readers apptainer gpu gpu-pack benchmark docs constraints

# `install` is the product alone, and `setup` adds the development tools.
install: .venv/.installed
setup: .venv/.installed-dev

$(UV):
	python3 -m venv .bootstrap
	.bootstrap/bin/python -m pip install --quiet --disable-pip-version-check uv==0.14.0

.venv/.installed: pyproject.toml constraints.txt | $(UV)
	$(UV) venv --quiet --allow-existing .venv
	$(UV) pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(UV) pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable '.[dev]'
	touch $@

quickstart: install
	$(BIN)/midtrain run quickstart

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# mypy uses one core, so the tests start beside it.
test: setup
	$(MAKE) --no-print-directory --jobs 2 lint test-quick

test-quick: setup
	$(PYTEST) -m "not slow and not exhaustive and not gpu"

# Other programs that read exports. Each goes in a folder of its own, in front of .venv, whose torch it uses.
readers: $(patsubst tests/readers/%.txt,.readers/%/.installed,$(wildcard tests/readers/*.txt))

.readers/%/.installed: tests/readers/%.txt | .venv/.installed
	rm -rf $(@D)
	$(UV) pip install --quiet --python .venv/bin/python --no-deps --only-binary :all: --no-compile-bytecode \
	    --target $(@D) --requirement $<
	touch $@

# These often wait for Slurm or for a time limit, so a third worker keeps two cores busy.
test-slow: WORKERS := 3
test-slow: setup readers
	$(PYTEST) -m "slow and not exhaustive and not gpu" --no-loadscope-reorder

test-exhaustive: setup readers
	$(PYTEST) -m "exhaustive and not gpu"

test-faults: setup
	$(BIN)/python -m tests.faults

# The oldest version of each dependency that pyproject.toml allows, in an environment of its own.
.lowest/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --clear .lowest
	$(UV) pip install --quiet --python .lowest/bin/python --resolution lowest-direct --editable '.[dev]'
	touch $@

test-lowest: BIN := .lowest/bin
test-lowest: .lowest/.installed
	$(PYTEST) -m "not slow and not exhaustive and not gpu"

# Runs the image's install.sh where there is no Docker, on a Python that holds the package versions of NVIDIA's image.
test-image: setup
	$(BIN)/pytest --capture=no --timeout=3600 tests/slurm/image/check_install.py

# For the tests of containers, on a machine that has no Apptainer. Debian 12 has no package of it.
apptainer:
	test -x .apptainer/bin/apptainer || \
	    micromamba create --quiet --yes --prefix "$(CURDIR)/.apptainer" --channel conda-forge apptainer=1.4.5

# The optional packages of the GPU checks. If Transformer Engine does not build, its cases are marked as not run.
.peers/olmo_core/.installed: benchmarks/gpu/peer.txt | .venv/.installed
	rm -rf $(@D)
	$(UV) pip install --quiet --python $(BIN)/python --no-deps --no-compile-bytecode --target $(@D) --requirement $<
	touch $@

.peers/transformer_engine: | .venv/.installed
	-$(BIN)/python -m benchmarks.gpu.te_build $@

# Where there is a GPU, every test's ranks run on it. A failed check does not keep the tests from running.
gpu: setup .peers/olmo_core/.installed .peers/transformer_engine
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'There is no GPU.'"
	$(BIN)/python -m benchmarks.gpu $(CHECKS); checks=$$?; \
	    $(if $(CHECKS),,$(BIN)/pytest -m "not slow and not exhaustive" tests/megatron_ext tests/midtrain tests/evals &&) \
	    exit $$checks

gpu-pack: install .peers/olmo_core/.installed .peers/transformer_engine
	$(BIN)/python -m benchmarks.gpu.pack $(HOST_PACKAGES)

.peers/.installed: benchmarks/peers/requirements.txt | $(UV)
	$(UV) venv --quiet --allow-existing .peers
	$(UV) pip install --quiet --python .peers/bin/python --requirement $<
	touch $@

benchmark: setup .peers/.installed
	$(BIN)/python -m benchmarks $(ROWS)

docs: setup
	$(BIN)/python -m recipes.reference > docs/keys.md

constraints: | $(UV)
	$(UV) pip compile --quiet pyproject.toml --extra dev --no-header --no-annotate --output-file constraints.txt
