# Every target sets up what it needs. Building takes Python 3.11+ and GCC 11+ or Clang 16+.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
JOBS ?= 2

NATIVE_SOURCES := $(shell find csrc -type f) CMakeLists.txt pyproject.toml
CXX_FILES := $(shell find csrc tests/native -name '*.h' -o -name '*.cpp')
BENCHMARKS := accuracy beside-ollama cluster constraints costs disk-cache drafts families fronting gguf images isolation kernel-sets kv-cache lora quantized serving shapes sharing
# Bytecode is written on first use, which is quicker than compiling all of torch.
# Ninja cannot share make's jobs.
DEV := MAKEFLAGS= PYTHONDONTWRITEBYTECODE= PATH="$(CURDIR)/.venv-dev/bin:$$PATH"
STRICT := CMAKE_COMPILE_WARNING_AS_ERROR=ON
# With ccache, the wheel reuses the kernels that were compiled for the tests.
CACHED := CMAKE_CXX_COMPILER_LAUNCHER=$(shell command -v ccache) CCACHE_BASEDIR="$(CURDIR)"
# It exists for Linux only. Elsewhere its tests skip.
TRITON_SERVER := $(if $(filter Linux,$(shell uname -s)),.venv-triton/installed)

.PHONY: serve test lint format test-sanitized test-arm test-packaging
.PHONY: test-makers test-large test-cluster test-gpu soak pins bench bench-gpu gpu-report bench-regression
.PHONY: test-retrieval bench-retrieval
.PHONY: $(BENCHMARKS:%=bench-%) clean

serve: .venv/installed
	.venv/bin/tokenmill serve $(MODEL) $(ARGS)

test: .venv-dev/installed $(TRITON_SERVER)
	$(DEV) OMP_NUM_THREADS=1 pytest --numprocesses $(JOBS) --dist loadfile $(ARGS)

# Downloads SmolLM3-3B, which is 6 GB.
test-large: .venv-dev/installed
	$(DEV) LARGE_MODELS=1 pytest tests/large $(ARGS)

# Quantized checkpoints, as their formats' own libraries write and read them.
test-makers: .venv-dev/installed build/makers/installed
	$(DEV) MAKERS=1 PYTHONPATH=build/makers pytest tests/makers $(ARGS)

# Real embedders and rerankers beside sentence-transformers, and their clients.
test-retrieval: .venv-dev/installed .venv-retrieval/installed
	RETRIEVAL_TESTS=1 .venv-retrieval/bin/python -m pytest tests/large/test_retrieval.py $(ARGS)

# Twenty kills, two nodes, autoscaling and more, in a quarter of an hour. It needs root, or
# `unshare -r -n make test-cluster`.
test-cluster: .venv-dev/installed
	$(DEV) CLUSTER_TESTS=full pytest tests/cluster $(ARGS)

lint: .venv-dev/installed
	$(DEV) ruff check .
	$(DEV) ruff format --check .
	$(DEV) mypy
	$(DEV) lint-imports
	$(DEV) clang-format --dry-run --Werror $(CXX_FILES)

format: .venv-dev/tools
	$(DEV) ruff check --fix-only .
	$(DEV) ruff format .
	$(DEV) clang-format -i $(CXX_FILES)

# Builds the native tests in build/$(1), with the CMake options $(2).
define build_native_tests
	$(DEV) cmake -S . -B build/$(1) -G Ninja -D$(STRICT) $(2)
	$(DEV) cmake --build build/$(1) --target kernel_tests
endef

test-sanitized: .venv-dev/build-tools
	$(call build_native_tests,sanitized,-DTOKENMILL_TESTING=ON -DTOKENMILL_SANITIZE=ON \
		-DCMAKE_CXX_FLAGS=-g1)
	build/sanitized/tests/native/kernel_tests

# Needs qemu-user and g++-aarch64-linux-gnu. Cortex-A72 has no dot product.
test-arm: .venv-dev/build-tools
	$(call build_native_tests,arm,-DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++)
	qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu neoverse-n1 build/arm/tests/native/kernel_tests
	qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu cortex-a72 build/arm/tests/native/kernel_tests

test-packaging: .venv-dev/installed
	$(DEV) $(CACHED) tests/packaging.sh -Cbuild-dir=build/dev -Ccmake.define.$(STRICT)

# These rewrite their parts of docs/performance.md. Run nothing else meanwhile.
bench: .venv-dev/installed .venv-peers/installed
	$(DEV) python -m benchmarks.speed $(ARGS)

bench-accuracy bench-families bench-gguf bench-quantized: .venv-peers/installed

bench-retrieval: .venv-dev/installed .venv-retrieval/installed
	.venv-retrieval/bin/python -m benchmarks.retrieval $(ARGS)

$(BENCHMARKS:%=bench-%): bench-%: .venv-dev/installed
	$(DEV) python -m benchmarks.$(subst -,_,$*) $(ARGS)

# These two compare bits and speed with another version. BASELINE is a Python that has it.
pins: .venv-dev/installed
	$(DEV) python -m benchmarks.pins $(BASELINE) $(ARGS)

bench-regression: .venv-dev/installed
	$(DEV) python -m benchmarks.regression $(BASELINE) $(ARGS)

# Ten minutes of mixed load, which fails on any wrong reply or leak.
soak: .venv-dev/installed
	$(DEV) python -m benchmarks.soak $(ARGS)

# These three need a GPU, and build nothing. docs/gpu.md lists what $(PYTHON) must have.
test-gpu:
	ALL_GPU_CASES=1 PYTHONPATH=src $(PYTHON) -m pytest --confcutdir=tests/cuda tests/cuda $(ARGS)

bench-gpu:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu $(ARGS)

# Tests, benchmark, profile and sweep, into build/gpu-report or $(OUT).
gpu-report:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu.report $(if $(OUT),--out $(OUT)) $(ARGS)

clean:
	rm -rf .venv .venv-dev .venv-peers .venv-retrieval .venv-triton build

# What `make serve` runs from: the product alone.
.venv/installed: $(NATIVE_SOURCES)
	$(PYTHON) -m venv .venv
	@echo "Installing Tokenmill and compiling its kernels. This takes a minute or two, once."
	.venv/bin/pip install --quiet --editable .
	touch $@

# Apart from the other tools, so that the C++ can compile while those are installed.
.venv-dev/build-tools: pyproject.toml
	$(PYTHON) -m venv .venv-dev
	.venv-dev/bin/pip install --quiet 'pip>=25.1'
	.venv-dev/bin/pip install --quiet --group build
	touch $@

.venv-dev/tools: .venv-dev/build-tools
	.venv-dev/bin/pip install --quiet --no-compile --group test --group lint
	# It pins an old huggingface_hub, but works with ours.
	.venv-dev/bin/pip install --quiet --no-deps text-generation==0.7.0
	touch $@

.venv-dev/installed: .venv-dev/tools $(NATIVE_SOURCES)
	$(DEV) $(CACHED) pip install --quiet --no-build-isolation --editable . \
		-Cbuild-dir=build/dev -Ccmake.define.$(STRICT) -Ccmake.define.TOKENMILL_TESTING=ON
	touch $@

# A real Triton Inference Server, to test against. Its Python backend needs an older numpy.
.venv-triton/installed: | .venv-dev/build-tools
	$(PYTHON) -m venv --without-pip .venv-triton
	.venv-dev/bin/pip --python .venv-triton/bin/python install --quiet --no-deps --no-compile \
		nvidia-pytriton==0.7.0 'numpy<2'
	touch $@

build/makers/installed: tests/makers/requirements.txt | .venv-dev/tools
	.venv-dev/bin/pip install --quiet --no-compile --no-deps --no-build-isolation --upgrade \
		--target $(@D) --requirement $<
	touch $@

# It adds the peers to what .venv-dev has.
SITE := -c 'import site; print(site.getsitepackages()[0])'
.venv-retrieval/installed: benchmarks/retrieval/requirements.txt | .venv-dev/installed
	$(PYTHON) -m venv --without-pip .venv-retrieval
	echo "import site; site.addsitedir('$$(.venv-dev/bin/python $(SITE))')" \
		> "$$(.venv-retrieval/bin/python $(SITE))/dev.pth"
	.venv-retrieval/bin/python -m pip install --quiet --no-compile --requirement $<
	touch $@

# llama.cpp and ik_llama.cpp are compiled for this processor, which takes 40 minutes of one core.
# ik_llama.cpp's package lacks a file that its programs need, so only its library is built.
.venv-peers/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	CMAKE_ARGS=-DGGML_NATIVE=ON .venv-peers/bin/pip install --quiet --requirement $<
	CMAKE_ARGS=-DGGML_NATIVE=ON .venv-peers/bin/pip install --quiet ik-llama-cpp-python==0.1.5 \
		--no-binary ik-llama-cpp-python --no-cache-dir -C build.targets=llama \
		-C install.components=none -C build-dir=$(abspath .venv-peers/ik)
	touch $@
