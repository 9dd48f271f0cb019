# Each target does its own set-up. locks/ holds the versions; `make lock` rewrites pip's.
PYTHON ?= python$(shell cat .python-version)
CONDA ?= $(firstword $(shell for c in micromamba mamba conda; do command -v $$c; done; true))
BIN := .venv/bin
TWO_RANKS := $(BIN)/mpiexec -n 2 $(BIN)/hpcleak
TENSORFLOW := $(shell sed -n 's/^tensorflow.*==//p' locks/pip.txt)
HOROVOD := .venv/.horovod-for-tensorflow-$(TENSORFLOW)
OPEN_MPI := OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
	PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe

.PHONY: setup demo test test-hpc test-open-mpi lint bench lock slurm

setup: .venv/.installed

demo: setup runs/demo-maps
	@echo "== 1 of 3: the bandpowers and nulls of split, filtered maps"
	$(TWO_RANKS) spectra configs/demo-ground-based.yaml --out runs/demo-spectra \
		--set spectra.realisations=32 --set spectra.filter_steps=12
	@echo "== 2 of 3: full-sky spectra from networks, and a CMB map from the Gibbs ILC"
	$(TWO_RANKS) run configs/demo-leakage.yaml
	$(TWO_RANKS) run configs/demo-ilc.yaml
	@echo "== 3 of 3: from the split, filtered maps to r, whose true value is 0.03"
	$(TWO_RANKS) run configs/demo-ground-based.yaml
	@echo "== Open these in a browser:" && ls runs/demo-*/report.html

runs/demo-maps: | setup
	$(BIN)/python -m hpcleak.examples.ground_based_maps $@

test: setup $(HOROVOD)
	$(BIN)/python -m pytest -m "not hpc" $(PYTEST_ARGS)

test-hpc: .venv-hpc/.installed slurm
	.venv-hpc/bin/python -m pytest -m hpc $(PYTEST_ARGS)

test-open-mpi: build/open-mpi/.installed
	$(OPEN_MPI) $(<D)/bin/python -m pytest -m "not hpc" $(PYTEST_ARGS) tests/test_smoke.py \
		tests/test_ranks.py -k "not (2_gb or grows or run_to_r)"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup $(HOROVOD) .venv-hpc/.installed
	$(BIN)/python -m benchmarks

lock:
	$(BIN)/pip list --format=freeze --exclude-editable --exclude pip > locks/pip.txt

.venv/.installed: pyproject.toml locks/pip.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c locks/pip.txt -e '.[cpu,mpich,cosmology,pysm,test,lint]'
	touch $@

$(HOROVOD): tools/install-horovod.sh | .venv/.installed
	PIP_CONSTRAINT="$(CURDIR)/locks/pip.txt" tools/install-horovod.sh .venv
	touch $@

# $(call conda_env,LOCK) makes or updates the environment that holds the target.
conda_env = $(or $(CONDA),$(error $(@D) needs micromamba, mamba or conda)) \
	$(if $(wildcard $(@D)/conda-meta),install,create) -q -y -p ./$(@D) \
	--override-channels -c conda-forge --file $(1)

.venv-hpc/.installed: pyproject.toml locks/hpc-conda.txt locks/pip.txt tests/build-hpc.sh
	$(call conda_env,locks/hpc-conda.txt)
	PIP_CONSTRAINT="$(CURDIR)/locks/pip.txt" tests/build-hpc.sh $(@D)
	$(@D)/bin/pip install -q -c locks/pip.txt -e '.[cpu,cosmology,test]'
	touch $@

build/open-mpi/.installed: pyproject.toml locks/open-mpi-conda.txt locks/pip.txt
	$(call conda_env,locks/open-mpi-conda.txt)
	$(@D)/bin/pip install -q -c locks/pip.txt -e '.[cpu,cosmology]' pytest hypothesis
	touch $@

# The tests start a one-node Slurm of their own, which takes root. Elsewhere they skip it.
slurm:
	@if [ "$$(id -u)" = 0 ] && ! command -v slurmctld >/dev/null; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq \
			--no-install-recommends slurmctld slurmd slurm-client munge; fi
