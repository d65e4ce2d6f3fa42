PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0

.PHONY: run test lint sanitize gpu-setup

run: gpu-setup  ## a one-minute campaign: on the GPU if there is one, else on the emulator
	$(BIN)/fusefuzz run --time 1m $(ARGS)

test: gpu-setup  ## every test; those that need a GPU skip without one
	$(BIN)/python -m pytest -n auto $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

sanitize: gpu-setup  ## every schedule under compute-sanitizer; needs a GPU
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 --report-api-errors no \
			--kernel-name 'regex=^(inner|outer|tiled|pointwise)_' \
			$(BIN)/python -m pytest -m gpu tests/compiler/test_schedules.py tests/compiler/test_tuned_schedules.py \
				tests/compiler/test_stores.py tests/compiler/test_layouts.py tests/compiler/test_review.py || exit; \
	done

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(TORCH)
	$(BIN)/python -m pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@

# With a GPU, adds the CuPy that matches torch's CUDA.
gpu-setup: $(VENV)/.installed
	@extra=$$($(BIN)/python -c 'import importlib.util, torch; \
		wanted = torch.cuda.is_available() and not importlib.util.find_spec("cupy"); \
		print("cuda" + torch.version.cuda.split(".")[0] if wanted else "")') && \
	if [ -n "$$extra" ]; then $(BIN)/python -m pip install --quiet $(TORCH) --editable ".[$$extra]"; fi
