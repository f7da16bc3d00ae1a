# Needs Python 3.11 to 3.15, make and a C compiler. Everything else is installed into .venv.
PYTHON ?= python3
PYTHONS ?= $(PYTHON)
NEWEST := 3.15
VENV ?= .venv
# The CUDA version to install CuPy for: by default the driver's, and none without a driver.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA[A-Z ]* Version: *(1[0-9]).*/\1/p' | sed 's/1[4-9]/13/' | grep '1[23]')
# For example, a simulated driver to run under.
WRAPPER ?=

export PATH := $(abspath $(VENV))/bin:$(PATH)
INSTALLED := $(VENV)/installed-cuda$(CUDA)
CORE := $(VENV)/built
CYTHON := $(shell find asyncaccel -name '*.pyx' -o -name '*.px[id]')
SOURCES := pyproject.toml setup.py $(CYTHON) $(wildcard asyncaccel/_native/runtime/*)
BIN := $(VENV)/bin

# $(call install,ENVIRONMENT,GROUPS), from pyproject.toml. pip has known groups since 25.1.
define install
$(1)/bin/python -m pip install --quiet 'pip>=25.1'
$(1)/bin/python -m pip install --quiet $(addprefix --group ,$(2))
endef

.PHONY: demo test test-simulated test-openmpi test-mpi4py test-newest test-torch test-hosts test-install
.PHONY: bench check-gpu lint docs sanitize sanitize-python soak setup clean

demo: $(CORE)
	$(WRAPPER) $(BIN)/mpiexec -n 2 $(BIN)/python examples/cg.py

test: setup
	$(WRAPPER) $(BIN)/python -m pytest $(ARGS)

test-simulated:
	$(MAKE) test CUDA=13 WRAPPER=tests/cudasim/run

# Uses the core that `setup` built in place.
test-openmpi: setup .venv-openmpi/installed
	PATH=$(abspath .venv-openmpi)/bin:$$PATH PYTHONPATH=$(CURDIR) \
		.venv-openmpi/bin/python -m pytest -m mpi tests/comm tests/halo $(ARGS)

.venv-openmpi/installed: pyproject.toml
	$(BIN)/python -m venv $(@D)
	$(call install,$(@D),test openmpi)
	touch $@

test-torch: setup .venv-torch/installed
	PYTHONPATH=$(CURDIR) .venv-torch/bin/python -m pytest -m torch tests/memory $(ARGS)

.venv-torch/installed: pyproject.toml
	$(BIN)/python -m venv $(@D)
	$(call install,$(@D),torch)
	touch $@

# On the CPU, with the newest Python and whatever versions pip finds for it.
test-newest: .venv-newest/built
	PATH=$(abspath .venv-newest)/bin:$$PATH .venv-newest/bin/python -m pytest -n 2 \
		tests/core tests/kernels tests/memory tests/scheduler \
		tests/comm/test_run.py::test_anyios_task_groups_work_on_a_loop_with_eager_tasks \
		tests/comm/test_run.py::test_main_may_catch_the_late_failure_of_a_shielded_task $(ARGS)

.venv-newest/installed: pyproject.toml
	if python$(NEWEST) --version >/dev/null 2>&1; then \
		python$(NEWEST) -m venv --clear $(@D); \
	elif command -v micromamba >/dev/null; then \
		rm -rf $(@D) && micromamba create --quiet --yes --prefix $(abspath $(@D)) \
			--override-channels --channel conda-forge python=$(NEWEST) pip; \
	else \
		echo "put python$(NEWEST) on the PATH, or micromamba to fetch it with" >&2; exit 1; \
	fi
	$(call install,$(@D),newest)
	touch $@

.venv-newest/built: .venv-newest/installed $(SOURCES)
	$(@D)/bin/python -m pip install --quiet --editable .
	touch $@

# The runtime calls MPI through mpi4py, as it does with a library that it cannot call directly.
test-mpi4py: setup
	ASYNCACCEL_MPI_CALLS=mpi4py $(WRAPPER) $(BIN)/python -m pytest -m mpi tests/comm tests/halo $(ARGS)

test-hosts: setup
	$(WRAPPER) tests/hosts.sh $(ARGS)

test-install:
	tests/install.sh $(PYTHONS)

bench: setup
	$(WRAPPER) $(BIN)/python -m benchmarks $(ARGS)

# All that is worth knowing from ten minutes on a GPU, in build/gpu-report.md.
check-gpu: setup
	$(WRAPPER) $(BIN)/python -m tests.gpu_check $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $(CYTHON)
	$(BIN)/lint-imports
	$(BIN)/mypy --strict asyncaccel tests/types
	$(BIN)/mypy --config-file= --cache-dir .mypy_cache/examples --check-untyped-defs --ignore-missing-imports --follow-imports silent examples

docs: setup
	$(BIN)/mkdocs build --strict

# The native runtime's stress tests, without Python, under each sanitizer.
sanitize: sanitize-thread sanitize-address,undefined
sanitize-%:
	mkdir -p build
	for test in tests/native/*.c; do \
		$(CC) -std=c11 -D_POSIX_C_SOURCE=200809L -O1 -g -Wall -Wextra -Werror -pthread \
			-fsanitize=$* -fno-sanitize-recover=all -Iasyncaccel/_native/runtime -o build/stress-$* \
			$$test asyncaccel/_native/runtime/*.c \
		&& setarch -R build/stress-$* || exit; \
	done

# The core's tests, on a copy of the package whose compiled modules check their use of memory.
# Python does not free all at exit, and the C++ library must come early for exceptions to work.
# No test may fork here: if another thread is in the sanitizer's allocator just then, its lock stays
# held in the child, which hangs at its next allocation.
sanitize-python: setup
	CFLAGS="-fsanitize=address -fno-omit-frame-pointer -DCYTHON_USE_FREELISTS=0" \
		$(BIN)/python setup.py --quiet build --force --build-base build/asan --build-lib build/asan/lib
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONMALLOC=malloc PYTHONSAFEPATH=1 \
		PYTHONPATH=$(CURDIR)/build/asan/lib $(WRAPPER) setarch -R $(BIN)/python -m pytest -n 2 -k 'not fork' \
		tests/core tests/memory tests/replay/test_replaying.py tests/replay/test_stopping.py \
		tests/scheduler/test_scheduler.py tests/cuda/test_native_kernels.py $(ARGS)

soak: setup
	ASYNCACCEL_SOAK=1 $(WRAPPER) $(BIN)/python -m pytest tests/soak --timeout 3600 $(ARGS)

setup: $(CORE) $(VENV)/installed-tools

# What the examples need comes first, so that `make demo` does not wait for the rest.
$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(call install,$(VENV),examples mpich $(addprefix cuda,$(CUDA)))
	touch $@

$(VENV)/installed-tools: pyproject.toml | $(INSTALLED)
	$(call install,$(VENV),dev)
	touch $@

$(CORE): $(INSTALLED) $(SOURCES)
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

clean:
	rm -rf .venv .venv-* build site *.egg-info asyncaccel/*/*.so
