PYTHON ?= python3
VENV ?= .venv
PINS ?=
RUN := $(VENV)/bin/python

.PHONY: demo test test-slow lint format bench gpu-report

demo: $(VENV)/installed
	$(RUN) -m tritonformer check
	$(RUN) -m tritonformer generate "The capital of France is" --model distilbert/distilgpt2 --backend triton --max-new-tokens 10

test: $(VENV)/installed
	$(RUN) -m pytest -n logical --maxprocesses 8 --dist worksteal $(ARGS)

test-slow: $(VENV)/installed
	$(RUN) -m pytest -n logical --maxprocesses 8 --dist worksteal -m slow $(ARGS)

lint: $(VENV)/installed
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy transformer
	$(RUN) -m mypy benchmarks examples

format: $(VENV)/installed
	$(RUN) -m ruff check --fix-only .
	$(RUN) -m ruff format .

bench: $(VENV)/installed
	@if $(RUN) -c "import torch; raise SystemExit(not torch.cuda.is_available())"; then \
		$(RUN) -m benchmarks.suite $(ARGS); status=$$?; $(RUN) -m benchmarks.report; exit $$status; \
	else \
		$(RUN) -m benchmarks.counts $(ARGS); \
	fi

# In the Python at hand, with no network.
gpu-report:
	$(PYTHON) -m pip install --quiet --no-deps --no-build-isolation --editable .
	$(PYTHON) -m benchmarks.gpu_report $(PARTS) $(if $(OUT),--results "$(OUT)") $(ARGS)

$(VENV)/installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet --no-compile --editable ".[test,lint]" $(PINS)
	touch $@
