PYTHON ?= python3
VENV ?= .venv
# The torch to install. `make test TORCH=torch==2.13.0` pins one.
TORCH ?= torch
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN = $(VENV)/bin

.PHONY: run test test-vllm test-llama-cpp test-mlx real sweep lint format sanitize cuda12

run: $(VENV)/installed
	$(BIN)/lowbit compress $(MODEL) --recipe rtn4.yaml -o out/$(notdir $(MODEL))-rtn4 --overwrite

test: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# vLLM's real engine and server, on the CPU. vLLM goes into a folder of its own, since it pins older libraries.
VLLM = $(abspath $(VENV))/vllm
test-vllm: $(VENV)/installed $(VLLM)/installed
	PYTHONPATH=$(VLLM) $(BIN)/pytest tests/vllm_engine

$(VLLM)/installed: tests/vllm_engine/requirements.txt | $(VENV)/installed
	$(BIN)/pip install --quiet --upgrade --no-deps --no-compile --target $(VLLM) --requirement $<
	touch $@

# Compiles the kernels with CUDA 12.6's NVRTC, in place of the one that torch brought. Needs no GPU.
CUDA12 = $(abspath $(VENV))/cuda12
cuda12: $(VENV)/installed
	$(BIN)/pip install --quiet --upgrade --target $(CUDA12) "cuda-bindings==12.9.*" "nvidia-cuda-nvrtc-cu12==12.6.*"
	PYTHONPATH=$(CUDA12) LD_PRELOAD=$(CUDA12)/nvidia/cuda_nvrtc/lib/libnvrtc.so.12 EXPECTED_NVRTC=12.6 \
		$(BIN)/pytest tests/kernels/test_compiler.py

# Runs GGUF outputs in llama.cpp and Ollama, which micromamba installs from conda-forge.
LLAMA_CPP ?= $(abspath $(VENV))/llama.cpp
OLLAMA ?= $(abspath $(VENV))/ollama
CONDA_CREATE = micromamba create --yes --quiet --override-channels --channel conda-forge --prefix
GGUF_READERS = $(LLAMA_CPP)/bin/llama-perplexity $(OLLAMA)/bin/ollama
WITH_GGUF_READERS = PATH="$(LLAMA_CPP)/bin:$(OLLAMA)/bin:$$PATH"
test-llama-cpp: $(VENV)/installed $(GGUF_READERS)
	$(WITH_GGUF_READERS) $(BIN)/pytest -m llama_cpp tests/gguf_files tests/hub tests/job

$(LLAMA_CPP)/bin/llama-perplexity:
	$(CONDA_CREATE) $(LLAMA_CPP) "llama.cpp=9222=cpu*"

$(OLLAMA)/bin/ollama:
	$(CONDA_CREATE) $(OLLAMA) "ollama=0.24.0=cpu*"

# Runs MLX outputs in mlx-lm, on the CPU. It goes into a folder of its own, so that `make test` skips these tests.
MLX = $(abspath $(VENV))/mlx
test-mlx: $(VENV)/installed $(MLX)/installed
	OMP_NUM_THREADS=1 PYTHONPATH=$(MLX) $(BIN)/pytest tests/mlx_folders/test_in_mlx_lm.py

$(MLX)/installed: tests/mlx_folders/requirements.txt | $(VENV)/installed
	$(BIN)/pip install --quiet --upgrade --no-deps --no-compile --target $(MLX) --requirement $<
	touch $@

# Real models from the hub, in each of those programs. It needs espeak-ng, and 20 GB of disk.
real: $(VENV)/installed $(VLLM)/installed $(MLX)/installed $(GGUF_READERS)
	$(WITH_GGUF_READERS) VLLM=$(VLLM) MLX=$(MLX) $(BIN)/pytest --capture=no tests/real

# Every family that transformers knows. It rewrites docs/families.md.
sweep: $(VENV)/installed
	$(BIN)/python tests/sweep.py

# Needs a GPU, and compute-sanitizer from the CUDA toolkit. cuda-bindings probes for newer driver calls, which is no error,
# and racecheck objects to cuDNN's attention.
sanitize: $(VENV)/installed
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --report-api-errors no --error-exitcode 1 \
			--kernel-name-exclude kns=cudnn $(BIN)/python kernels/benchmarks/exercise.py || exit; \
	done

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
