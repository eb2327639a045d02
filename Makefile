# Every target first sets up .venv. To use an environment that is already there instead: make TARGET PY=python3
# To use the cubins that are already in src/tileway/cubins/, and no compiler: make TARGET PY=python3 PREBUILT=1
PYTHON ?= python3
TORCH ?= torch==2.13.0 triton==3.7.1
PY = .venv/bin/python
VENV = $(if $(filter file,$(origin PY)),.venv/.ready)
export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))

# The compiler has a folder of its own, because torch pins other releases of its packages. New pins give a new stamp.
COMPILER_PINS := $(shell grep -o 'nvidia-[a-z0-9-]*==[0-9.]*' pyproject.toml)
COMPILER := .cache/compiler/.ready-$(firstword $(shell echo $(COMPILER_PINS) | cksum))

# Each worker loads torch, and on a GPU holds a context, so more than a few only cost memory.
PYTEST_FLAGS ?= -n auto --maxprocesses 4 --dist worksteal
CALLS ?= 2000
# Failed driver calls are the launcher's to report. OURS skips PyTorch's kernels, but initcheck must see what they write.
SANITIZER ?= compute-sanitizer --error-exitcode 1 --report-api-errors no
OURS = --kernel-name-exclude kns=_ZN2at

NEED_CUBINS = test -f src/tileway/cubins/manifest.json || { echo "PREBUILT is set, but there are no cubins"; exit 1; }
BUILD_CUBINS = $(if $(PREBUILT),@$(NEED_CUBINS),$(PY) build/cubins.py $(1))

.PHONY: demo test setup cubins lint dist check-dist pytest triton-chips transformers-models stress sanitize
.NOTPARALLEL:

demo: cubins
	$(PY) examples/demo.py

test: lint check-dist pytest

setup: $(VENV) $(if $(PREBUILT),,$(COMPILER))

.venv/bin/python:
	$(PYTHON) -m venv .venv

$(COMPILER): | $(if $(VENV),.venv/bin/python)
	rm -rf $(@D)
	$(PY) -m pip install --quiet --no-deps --target $(@D) $(COMPILER_PINS)
	touch $@

# pip would write the bytecode on one core. Like pip, this passes over the few files that are not valid Python.
.venv/.ready: pyproject.toml | .venv/bin/python $(COMPILER)
	$(PY) -m pip install --quiet --no-compile $(TORCH) editables hatchling
	$(PY) -m pip install --quiet --no-compile --no-build-isolation --editable '.[dev]'
	$(PY) -W ignore -m compileall -qq -j 0 .venv/lib || true
	touch $@

cubins: setup
	$(call BUILD_CUBINS)

lint: $(VENV)
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy
	$(if $(shell command -v actionlint),actionlint,@echo "actionlint is not on PATH: the checks workflow runs it")

dist: setup
	rm -rf dist
	$(PY) -m build --no-isolation --skip-dependency-check --sdist --wheel

check-dist: dist
	$(PY) -m twine check --strict dist/*
	if $(PY) -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then \
		$(PY) -m cibuildwheel --platform linux --print-build-identifiers; \
	else echo "cibuildwheel needs Python 3.11: its configuration is not checked"; fi

pytest: cubins
	$(PY) -m pytest $(PYTEST_FLAGS)

triton-chips: $(VENV)
	$(PY) -m pytest tests/kernels_triton/test_compile.py --all-chips

transformers-models: $(VENV)
	PYTHONPATH=tests:$$PYTHONPATH $(PY) -m support.every_causal_model

stress: cubins
	$(PY) -m pytest $(PYTEST_FLAGS) tests/stress --calls $(CALLS) $(if $(ROUTE),--route $(ROUTE))

# Without the caching allocator each tensor is an allocation of its own, so memcheck sees an access past its end.
sanitize: setup
	$(PY) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make sanitize needs a GPU")'
	$(call BUILD_CUBINS,--lineinfo)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(SANITIZER) --tool memcheck $(OURS) $(PY) -m pytest -m sanitize
	$(SANITIZER) --tool racecheck $(OURS) $(PY) -m pytest -m sanitize
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(SANITIZER) --tool initcheck $(PY) -m pytest -m sanitize
