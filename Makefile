PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-gpu lint test-oldest-dali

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
	$(@D)/bin/pip install -q -e '.[plot]' hypothesis pytest pytest-timeout pytest-xdist \
		nvidia-dali-cuda120==$$(sed -n 's/.*nvidia-dali-cuda120>=//p' setup.cfg) \
		"av==$$(sed -n 's/^ *av>=//p' setup.cfg).*"
	touch $@

$(VENV)/.demo: $(VENV)/.made setup.cfg
	$(BIN)/pip install -q -e '.[plot]'
	touch $@

$(VENV)/.test: $(VENV)/.made setup.cfg
	$(BIN)/pip install -q -e '.[test]'
	touch $@
