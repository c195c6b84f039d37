PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
UV := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt
# uv compiles no bytecode. Unless Python can write .pyc files, every test process recompiles torch.
unexport PYTHONDONTWRITEBYTECODE

# Options of gpu-check. GPU_PYTHON is an interpreter with the dependencies installed. If it is empty, .venv is used.
GPU_PYTHON ?=
RESULTS_DIR ?= outputs/gpu-check
WORK_DIR ?= build/gpu-check

.PHONY: demo test test-quick gpu-check

demo: .venv/.base
	$(BIN)/python scripts/demo.py

test: .venv/.dev .venv/.browser
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

test-quick: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup -m "not slow and not network and not gpu"

gpu-check: $(if $(GPU_PYTHON),,.venv/.gpu)
	$(or $(GPU_PYTHON),$(BIN)/python) scripts/gpu_check.py --results_dir "$(RESULTS_DIR)" --work_dir "$(WORK_DIR)" \
		$(if $(PART),--part $(PART)) $(if $(STEPS),--steps $(STEPS)) $(if $(TOY),--toy)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

# uv takes a third of pip's time. The demo uses pip, which reads the user's index configuration.
.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) uv
	$(UV) --editable ".[dev]"
	$(UV) --no-deps voxcpm==2.0.3
	touch $@

.venv/.gpu: .venv/.dev
	$(UV) --editable ".[gpu]"
	touch $@

# The report is tested in a real browser: the system's Chromium, Debian's package if run as root, or Playwright's.
.venv/.browser: .venv/.dev
	command -v chromium || command -v google-chrome \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -qq --no-install-recommends chromium >/dev/null; } \
		|| $(BIN)/playwright install chromium
	touch $@
