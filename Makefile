PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

CORE = dali_lifecycle/video/decoding/core
CORE_SOURCES = $(wildcard $(CORE)/*.h $(CORE)/*.cpp)

.PHONY: demo test test-gpu test-sanitizers lint test-oldest-dali

demo: $(VENV)/.demo
	$(BIN)/dali-lifecycle demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest -n auto --maxprocesses 4 $(ARGS)

test-gpu: $(VENV)/.test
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
CORE_TESTS = $(addprefix tests/video/test_,pixels.py routes.py decoders.py)
SANITIZED = DALI_LIFECYCLE_CORE=$$(find $(VENV)/$(1) -name _native.so) \
	LD_PRELOAD="$$($(CXX) -print-file-name=$(2)) $$($(CXX) -print-file-name=libstdc++.so)"

test-sanitizers: $(VENV)/address/.built $(VENV)/thread/.built
	$(call SANITIZED,address,libasan.so) ASAN_OPTIONS=detect_leaks=0 \
		$(BIN)/pytest --capture=sys $(CORE_TESTS)
	$(call SANITIZED,thread,libtsan.so) TSAN_OPTIONS="halt_on_error=1 ignore_noninstrumented_modules=1" \
		setarch -R $(BIN)/pytest --capture=sys $(CORE_TESTS)

$(VENV)/%/.built: $(VENV)/.test
	CXXFLAGS=-fsanitize=$* LDFLAGS=-fsanitize=$* \
		$(BIN)/python setup.py -q build_ext --force --build-lib $(@D) --build-temp $(@D)
	touch $@

# The core tests, on the oldest DALI and PyAV that setup.cfg allows.
OLDEST = $(VENV)-oldest-dali

test-oldest-dali: $(OLDEST)/.core
	$(OLDEST)/bin/pytest -n auto --maxprocesses 4 -m "not slow" --ignore tests/trainers

# Without a GPU, torch's CPU build saves gigabytes. Where pip finds none, the usual one is taken.
TRY = $(@D)/bin/pip install -q --retries 0 --timeout 10 --no-deps

$(VENV)/.made $(OLDEST)/.made:
	$(PYTHON) -m venv $(@D)
	nvidia-smi -L >/dev/null 2>&1 \
		|| $(TRY) torch==2.13.0+cpu 2>/dev/null \
		|| $(TRY) torch --index-url https://download.pytorch.org/whl/cpu 2>/dev/null \
		|| echo "No CPU build of torch was found."
	touch $@

$(OLDEST)/.core: $(OLDEST)/.made setup.cfg
	$(@D)/bin/pip install -q -e '.[plot]' hypothesis pillow pytest pytest-timeout pytest-xdist \
		nvidia-dali-cuda120==$$(sed -n 's/.*nvidia-dali-cuda120>=//p' setup.cfg) \
		"av==$$(sed -n 's/^ *av>=//p' setup.cfg).*"
	touch $@

$(VENV)/.demo: $(VENV)/.made setup.cfg $(CORE_SOURCES)
	$(BIN)/pip install -q -e '.[plot]'
	touch $@

$(VENV)/.test: $(VENV)/.made setup.cfg $(CORE_SOURCES)
	$(BIN)/pip install -q -e '.[test]'
	touch $@

# The manual, as a site in build/site. A broken link or a wrong docstring fails the build.
.PHONY: docs
docs: $(VENV)/.docs
	$(BIN)/mkdocs build

$(VENV)/.docs: $(VENV)/.made setup.cfg
	$(BIN)/pip install -q -e '.[docs]'
	touch $@
