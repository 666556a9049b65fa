PYTHON ?= python3
NEWEST_PYTHON ?= python3.12
VENV ?= .venv
BIN := $(VENV)/bin
# PART=2/3 runs every third test, from the second.
PART ?= 1/1
# With a worker on each core, BLAS threads would only spin against each other.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --part $(PART)
# Many tests start a process, and each would compile the source of every library again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-newest test-full test-many test-optimized lint demo notebooks docs gpu-report

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml that has been installed.
$(VENV)/%.extra: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@

test: $(VENV)/test.extra
	$(PYTEST) -m "not full"

# The same tests on the newest JAX that is allowed, which needs Python 3.12.
test-newest:
	$(MAKE) test VENV=.venv-newest PYTHON="$(NEWEST_PYTHON)"

# The slower tests: those that compile many programs, and those that need XLA's optimiser.
test-full: test-many test-optimized

test-many: $(VENV)/test.extra
	$(PYTEST) -m "full(optimized=False)"

test-optimized: $(VENV)/test.extra
	$(PYTEST) -m "full and not full(optimized=False)"

lint: $(VENV)/lint.extra
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(VENV)/demo.extra
	$(BIN)/python examples/mauna_loa.py

# Runs every notebook, and rewrites its outputs.
notebooks: $(VENV)/notebooks.extra
	$(BIN)/python notebooks/run.py

# It runs in the environment that is active, whose JAX must see the GPU.
gpu-report:
	PYTHONPATH=. $(PYTHON) benchmarks/gpu_report.py

docs: $(VENV)/docs.extra
	$(BIN)/pdoc --docformat google --no-show-source --output-directory build/api structops
