# `make demo` and `make test` set up everything that they need in .venv.
# To use an environment that already has jaxconv, pass its interpreter: `make test RUN=python`.

PYTHON ?= python3
VENV ?= .venv
RUN ?= $(VENV)/bin/python

has_gpu := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo yes)
comma := ,
extras := test,lint$(if $(has_gpu),$(comma)cuda)
installed := $(if $(filter $(VENV)/%,$(RUN)),$(VENV)/installed)
native_sources := CMakeLists.txt pyproject.toml $(shell find cmake csrc -type f ! -name '*.pyc')
cxx_sources := $(shell find csrc benchmarks -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
pytest := $(RUN) -m pytest -n auto --maxprocesses 12

.PHONY: install demo test test-gpu lint format

install: $(installed)

$(VENV)/installed: $(native_sources)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxconv needs Python 3.11 or newer; name one with PYTHON=")'
	test -x $(RUN) || $(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --editable '.[$(extras)]'
	touch $@

demo: install
	$(RUN) examples/denoise.py $(ARGS)

test: install
	$(pytest) $(ARGS)

test-gpu: install
	$(pytest) --require-gpu -m 'not host' $(ARGS)

lint: install
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	PATH="$(VENV)/bin:$$PATH" clang-format --dry-run --Werror $(cxx_sources)

format: install
	$(RUN) -m ruff format .
	PATH="$(VENV)/bin:$$PATH" clang-format -i $(cxx_sources)
