# Each target first sets up .venv with what it needs. ARGS="key=value ..." is passed on.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint docs gpu

train: .venv/.base
	$(BIN)/python train.py init_from=auto $(ARGS)
	@echo "first:   . $(BIN)/activate"

test: .venv/.dev .venv/transformers4
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.base
	(printf '# Config reference\n\nWhat `python train.py --help` prints; `make docs` writes this page.\n\n```\n'; \
	 $(BIN)/python train.py --help | sed -n '/^training:/,$$p'; echo '```') > docs/reference.md

# Writes gpu-report.md within 10 minutes, also if the tests fail. To compare with nanoGPT: ARGS="nanogpt=CHECKOUT"
gpu: SHELL := bash -o pipefail
gpu: .venv/.dev
	(echo '```'; nvidia-smi -L; \
	 timeout -k 5 240 $(BIN)/python -m pytest -q --tb=short -n 4 tests/test_gpu.py; tests=$$?; \
	 timeout -k 5 340 $(BIN)/python -m tools.bench repeats=1 cases=gpu-profile,gpu-gpt2 $(ARGS); bench=$$?; \
	 echo '```'; echo "Exit codes, where 124 is out of time: tests $$tests, benchmark $$bench"; \
	 exit $$((tests || bench))) 2>&1 | tee gpu-report.md

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	DISABLE_CUDA=1 $(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@ .venv/.base

# The tests also load exports with the older transformers.
.venv/transformers4: | .venv/.dev
	$(BIN)/python -m pip install -q --no-deps --target $@ transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2
