PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Each process that a test starts would otherwise compile mupkit again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-gpu lint wheel slurm

demo: .venv/core
	$(BIN)/python scripts/coord_check.py --widths 64 128 256 512

test: .venv/dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

test-all: .venv/old .venv/megatron slurm
	MUPKIT_ALL_TESTS=1 $(MAKE) test

test-gpu: .venv/dev
	MUPKIT_GPU_TESTS=1 $(BIN)/python -m pytest -q -rs -n 4 tests/gpu

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

wheel: .venv/dev
	PYTHON=$(PYTHON) bash scripts/try_install.sh

# The tests start a cluster of their own from these, which only root can do.
slurm:
	[ "$$(id -u)" -ne 0 ] || command -v slurmctld > /dev/null || { apt-get --quiet=2 update && \
		DEBIAN_FRONTEND=noninteractive apt-get --quiet=2 install --no-install-recommends \
		slurmctld slurmd slurm-client munge > /dev/null; }

# torch goes first, so that nothing else pulls in another build of it.
.venv/core: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable .
	touch $@

# mup asks for a torchvision that it does not use, and that does not import beside this torch.
.venv/dev: .venv/core
	$(INSTALL) --editable '.[hf,deepspeed,parquet,search,slurm,dev]'
	$(INSTALL) --no-deps mup
	touch $@

# An environment as trainers pin it, which has nothing of mupkit's.
.venv/old: | .venv/core
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge \
		python=3.10 'pytorch-cpu=2.3' 'numpy<2'

# It stands apart, since other libraries change their ways if they can import it.
.venv/megatron: | .venv/core
	$(INSTALL) --no-deps --target $@ megatron-core
