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
cxx_sources := $(shell find csrc benchmarks tests -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
python := $(if $(findstring /,$(RUN)),$(abspath $(RUN)),$(RUN))
pytest := $(RUN) -m pytest -n auto --maxprocesses 12 --dist worksteal

# The Python sources are the checkout's, and the native module is the installed one.
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
# Packages are installed without bytecode. Unless Python may keep it, each test process compiles JAX.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install wheel demo test test-gpu campaign soak sanitize sanitize-gpu lint format

install: $(installed)

$(VENV)/installed: $(native_sources)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxconv needs Python 3.11 or newer; name one with PYTHON=")'
	test -x $(RUN) || $(PYTHON) -m venv $(VENV)
	rm -rf build/wheel
	$(RUN) -m pip wheel --no-deps --wheel-dir build/wheel .
	$(RUN) -m pip install --force-reinstall --no-deps build/wheel/*.whl
	$(RUN) -m pip install --no-compile "$$(echo build/wheel/*.whl)[$(extras)]"
	touch $@

# It needs C and C++ libraries as new as this system's. BUILT names a folder that has the plain wheel.
wheel:
	$(PYTHON) -m venv build/packaging
	build/packaging/bin/pip install --quiet auditwheel patchelf
ifndef BUILT
	rm -rf build/release
	JAXCONV_CUDA_ARCHITECTURES="80;90;100;120" build/packaging/bin/pip wheel --no-deps --wheel-dir build/release .
endif
	PATH="$(CURDIR)/build/packaging/bin:$$PATH" auditwheel repair --wheel-dir dist $(or $(BUILT),build/release)/*.whl

demo: install
	$(RUN) examples/denoise.py $(ARGS)

test: install
	$(pytest) $(ARGS)

test-gpu: install
	$(pytest) --require-gpu --long=all -m 'not host' $(ARGS)

campaign: install
	$(RUN) tests/campaign.py --jobs $(shell nproc) $(ARGS)

soak: install
	$(RUN) tests/soak.py $(ARGS)

# The CPU kernels and handlers under AddressSanitizer and UBSan, from a build of their own.
FUZZ_SEEDS ?= 40
PROBLEMS ?= 600
sanitize: install
	$(RUN) -m pip install --upgrade --no-deps --target build/sanitized . \
	  -C cmake.define.JAXCONV_CUDA=OFF -C cmake.define.JAXCONV_SANITIZE=ON
	cd build/sanitized && export PYTHONPATH="$$PWD" JAX_PLATFORMS=cpu ASAN_OPTIONS=detect_leaks=0 \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" && \
	  FUZZ_SEEDS=$(FUZZ_SEEDS) $(python) -m pytest -q -n auto --import-mode=append $(CURDIR)/tests/runtime/test_handlers.py && \
	  $(python) $(CURDIR)/tests/campaign.py --count $(PROBLEMS) --jobs $(shell nproc)

# Every CUDA kernel under each of compute-sanitizer's tools. With -j, the tools run side by side.
sanitize-gpu: $(addprefix sanitize-gpu-,memcheck racecheck initcheck synccheck)

# initcheck has to see XLA's kernels too, since they write what ours read.
flags_memcheck := --kernel-name kns=jaxconv
flags_racecheck := $(flags_memcheck)
flags_synccheck := $(flags_memcheck) --num-cuda-barriers 1024
sanitize-gpu-%: install
	compute-sanitizer --tool $* --error-exitcode 1 --report-api-errors no $(flags_$*) \
	  $(RUN) tests/every_kernel.py $(ARGS)

lint: install
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	PATH="$(VENV)/bin:$$PATH" clang-format --dry-run --Werror $(cxx_sources)

format: install
	$(RUN) -m ruff format .
	PATH="$(VENV)/bin:$$PATH" clang-format -i $(cxx_sources)
