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

# The oldest DALI goes in a folder of its own, ahead of the environment's on the path.
OLDEST_DALI = $(shell sed -n 's/.*nvidia-dali-cuda120>=//p' setup.cfg)
OLDEST = $(abspath $(VENV))/dali-$(OLDEST_DALI)

test-oldest-dali: $(VENV)/.test
	test -d $(OLDEST) || $(BIN)/pip install -q --no-deps --target $(OLDEST) nvidia-dali-cuda120==$(OLDEST_DALI)
	PYTHONPATH=$(OLDEST) $(BIN)/python -c "import nvidia.dali as d; assert d.__file__.startswith('$(OLDEST)')"
	PYTHONPATH=$(OLDEST) $(BIN)/pytest -n auto --maxprocesses 4 -m "not slow" --ignore tests/trainers --ignore tests/cli

# Without a GPU, torch's CPU build saves gigabytes. Where pip has none, the usual one is taken.
CPU_TORCH = $(BIN)/pip install -q --retries 0 --timeout 10 --no-deps

$(VENV)/.made:
	$(PYTHON) -m venv $(VENV)
	nvidia-smi -L >/dev/null 2>&1 \
		|| $(CPU_TORCH) torch==2.13.0+cpu 2>/dev/null \
		|| $(CPU_TORCH) torch --index-url https://download.pytorch.org/whl/cpu 2>/dev/null \
		|| echo "No CPU build of torch was found."
	touch $@

$(VENV)/.demo: $(VENV)/.made setup.cfg
	$(BIN)/pip install -q -e '.[plot]'
	touch $@

$(VENV)/.test: $(VENV)/.made setup.cfg
	$(BIN)/pip install -q -e '.[test]'
	touch $@
