PYTHON ?= python3
# The PyTorch release to install, from 2.11 to 2.14: make test TORCH=torch==2.14.1
TORCH ?= torch==2.13.0
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
LOWER_BOUNDS_ENV ?= .venv/lower-bounds
LOWER_BOUNDS_PYTHON := PYTHONPATH=shared $(LOWER_BOUNDS_ENV)/bin/python
LOWER_BOUNDS_TESTS ?= tests/io tests/data tests/transforms tests/metrics

.PHONY: demo test lint gpu lower-bounds

demo: .venv/installed
	$(BIN)/leanseg demo leanseg-demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile

gpu: .venv/installed-dev
	$(BIN)/python -c 'import torch; torch.zeros(1).cuda()'
	$(BIN)/pytest tests/engine/test_cuda.py
	$(BIN)/python -m tests.benchmarks.speed runs/gpu --device cuda --only gpu_steps gpu_prediction stock literal
	$(if $(TASKS),$(BIN)/python -m tests.benchmarks.accuracy $(TASKS) runs/gpu/accuracy --minutes 1)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Tests, trains and predicts with every requirement at its lower bound, except PyTorch, which TORCH selects. Then it
# repeats the tests with the newest NumPy and SciPy, which pip also installs beside those lower bounds.
lower-bounds:
	$(PYTHON) -m venv $(LOWER_BOUNDS_ENV)
	sed '/^torch>/d; s/>=/==/' shared/leanseg/requirements.txt > $(LOWER_BOUNDS_ENV)/pinned.txt
	$(LOWER_BOUNDS_PYTHON) -m pip install --quiet '$(TORCH)' -r $(LOWER_BOUNDS_ENV)/pinned.txt \
		hypothesis itk pytest scikit-learn
	$(LOWER_BOUNDS_PYTHON) -m pytest --quiet $(LOWER_BOUNDS_TESTS)
	rm -rf $(LOWER_BOUNDS_ENV)/demo
	$(LOWER_BOUNDS_PYTHON) -m leanseg demo $(LOWER_BOUNDS_ENV)/demo
	$(LOWER_BOUNDS_PYTHON) -m pip install --quiet --upgrade numpy scipy
	$(LOWER_BOUNDS_PYTHON) -m pytest --quiet $(LOWER_BOUNDS_TESTS)

.venv/installed: pyproject.toml shared/leanseg/requirements.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) '$(TORCH)' --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --editable '.[dev]'
	touch $@
