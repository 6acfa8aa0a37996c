PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
OLDEST = $(VENV)-oldest

# Tests run side by side, so torch's own threads would only compete for the cores. Many start
# Python again, which takes seconds longer where the environment forbids it to cache bytecode.
PARALLEL = OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
	$(1)/bin/pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

CORE = dali_lifecycle/video/decoding/core
CORE_SOURCES = $(wildcard $(CORE)/*.h $(CORE)/*.cpp)
LIBRARY = dali_lifecycle/video/decoding/_native.so

.PHONY: demo test test-slow test-gpu lint test-sanitizers test-oldest test-oldest-dali docs

demo: $(VENV)/.demo $(LIBRARY)
	$(BIN)/dali-lifecycle demo $(ARGS)

test: $(VENV)/.test $(LIBRARY)
	$(call PARALLEL,$(VENV)) -m "not slow"

test-slow: $(VENV)/.test $(LIBRARY)
	$(call PARALLEL,$(VENV)) -m slow

test-gpu: $(VENV)/.test $(LIBRARY)
	$(BIN)/python -c "import torch, sys; torch.cuda.is_available() or sys.exit('There is no GPU.')"
	$(BIN)/pip install -q "cupy-cuda$$($(BIN)/python -c 'import torch; print(torch.version.cuda[:2])')x"
	$(BIN)/pytest --gpu $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(CORE_SOURCES)
	$(CXX) -std=c++17 -O2 -Wall -Wextra -Wshadow=local -Werror -DSOURCE_CHECKSUM=0 \
		-c $(CORE)/core.cpp -o /dev/null

# The core's tests, on builds of it that check every access to memory, and then every lock.
# Python is not built with a sanitizer, so the sanitizer's library has to be loaded ahead of it.
# A report ends the process at once, and would be lost if pytest captured the descriptors.
CORE_TESTS = $(addprefix tests/video/test_,pixels.py routes.py decoders.py in_order.py)
SANITIZED = DALI_LIFECYCLE_CORE=$(abspath $(VENV)/$(1)/$(LIBRARY)) \
	LD_PRELOAD="$$($(CXX) -print-file-name=$(2)) $$($(CXX) -print-file-name=libstdc++.so)" \
	$(call PARALLEL,$(VENV)) --capture=sys --max-worker-restart 0 $(CORE_TESTS)

# The thread sanitizer of g++ 12 cannot start at randomised addresses, which setarch turns off.
test-sanitizers: $(VENV)/address/$(LIBRARY) $(VENV)/thread/$(LIBRARY)
	ASAN_OPTIONS=detect_leaks=0 $(call SANITIZED,address,libasan.so)
	TSAN_OPTIONS="halt_on_error=1 suppressions=$(abspath tests/thread-sanitizer.supp)" \
		setarch -R env $(call SANITIZED,thread,libtsan.so)

# The core tests, on the lowest version of each requirement that setup.cfg allows.
test-oldest test-oldest-dali: $(OLDEST)/.test $(LIBRARY)
	$(call PARALLEL,$(OLDEST)) -m "not slow" --ignore tests/trainers

# The manual, as a site in build/site. A broken link or a wrong docstring fails the build.
docs: $(VENV)/.docs
	$(BIN)/mkdocs build

# Installing the package builds the core. This builds it again after its sources have changed.
$(LIBRARY): $(CORE_SOURCES) setup.py | $(VENV)/.made
	$(BIN)/python setup.py -q build_ext --force --inplace

# setup.py goes on where the compiler fails, so the last line checks that there is a result.
$(VENV)/%/$(LIBRARY): $(CORE_SOURCES) setup.py | $(VENV)/.test
	rm -f $@
	CFLAGS=-fsanitize=$* CXXFLAGS=-fsanitize=$* LDFLAGS=-fsanitize=$* \
		$(BIN)/python setup.py -q build_ext --build-lib $(VENV)/$* --build-temp $(VENV)/$*
	test -f $@

# Without a GPU, torch's CPU build saves gigabytes. Where pip finds none, the usual one is taken.
TRY = $(BIN)/pip install -q --retries 0 --timeout 10 --no-deps

$(VENV)/.made:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q 'setuptools>=70.1'
	nvidia-smi -L >/dev/null 2>&1 \
		|| $(TRY) torch==2.13.0+cpu 2>/dev/null \
		|| $(TRY) torch --index-url https://download.pytorch.org/whl/cpu 2>/dev/null \
		|| echo "No CPU build of torch was found."
	touch $@

$(VENV)/.demo: $(VENV)/.made setup.cfg
	$(BIN)/pip install -q -e '.[plot]'
	touch $@

$(VENV)/.test: $(VENV)/.made setup.cfg
	$(BIN)/pip install -q -e '.[test]'
	touch $@

$(VENV)/.docs: $(VENV)/.made setup.cfg
	$(BIN)/pip install -q -e '.[docs]'
	touch $@

# uv finds the lowest versions, and the tests' own tools then have to fit them. torchvision is
# tested here, because PyPI's does not load beside the CPU build of torch in the other environment.
$(OLDEST)/.test: setup.cfg
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/pip install -q uv
	$(OLDEST)/bin/uv pip install -q --python $(OLDEST) --resolution lowest-direct \
		-e '.[plot,parquet,remote]'
	$(OLDEST)/bin/uv pip freeze --python $(OLDEST) --exclude-editable >$(OLDEST)/versions.txt
	$(OLDEST)/bin/uv pip install -q --python $(OLDEST) --constraint $(OLDEST)/versions.txt \
		flask flask-cors hypothesis 'moto[s3]' pandas pytest pytest-timeout pytest-xdist torchvision
	touch $@
