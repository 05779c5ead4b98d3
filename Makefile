# Shortcuts over CMake. Each target installs what it needs first; `make help` lists them.

JOBS ?= $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
CMAKE_ARGS ?=
CTEST_ARGS ?=
DEMO_DATA ?= /usr/share/datasets/fashion-mnist
DEMO_ARGS ?=
FUZZ_SECONDS ?= 60
FUZZ_PARSERS ?=
PYTEST_ARGS ?=
PREFIX ?= /usr/local
ROUTES ?=
BENCH_ARGS ?=
BENCH_PYTHON ?= .cache/venv/bench/bin/python
SERVING_BENCH_ARGS ?=
INPUT_BENCH_ARGS ?=
INPUT_BENCH_PYTHON ?= .cache/venv/bench-input/bin/python

BUNDLED_TESTS := ops_test kernels_test transforms_test train_test mesh_test gpu_test
BUILD := build/release
SHOAL := $(BUILD)/bin/shoal
PYTHON := .cache/venv/python/bin/python
WITH_MODULE := PYTHONPATH=$(abspath $(BUILD)/python)
NEIGHBOURS := tests/jax/test_neighbours.py
LINT_BIN := .cache/venv/lint/bin
COMPILE = cmake --build $(BUILD) --parallel $(JOBS)
CTEST = ctest --output-on-failure --no-tests=error $(CTEST_ARGS)
sources = $(shell find $(wildcard bench cli examples include python scripts src tests) -type f $(1) | sort)
CPP_FILES = $(call sources,\( -name '*.cpp' -o -name '*.h' -o -name '*.cuh' \))
PYTHON_FILES = $(call sources,-name '*.py')

.PHONY: all demo test lint format sanitize fuzz bench bench-input bench-session bench-job bench-servers bench-mesh \
  bench-cluster bench-cores bench-language bench-serving bench-sharding count-gpu check-pretrained check-arm check-gpu check-jax check-torch check-neighbours check-tables check-install python stubs install deb wheel \
  bundle clean help configure configure-python cudnn-frontend lint-tools test-tools peers tensorflow
# The targets share build folders and the package manager. Their own work is parallel.
.NOTPARALLEL:
# These measure and check the CPU. `check-gpu` is for a card.
bench bench-% check-jax check-torch check-neighbours check-tables check-pretrained: export SHOAL_PLATFORM := cpu

all: configure ## Build build/release/bin/shoal
	$(COMPILE) --target bin/shoal plugins

# Without NVIDIA's driver, nothing would load the GPU plug-in.
demo: configure ## Train the cnn on Fashion-MNIST over all cores, and print its test accuracy
	$(COMPILE) --target bin/shoal $(if $(shell /sbin/ldconfig -p | grep -F libcuda.so.1),plugins)
	@test -d "$(DEMO_DATA)" || scripts/setup.sh demo
	@scripts/demo.sh $(SHOAL) "$(DEMO_DATA)" $(DEMO_ARGS)

# The MPIs have to be there before CMake looks for them.
test: test-tools configure-python ## Build and run all tests
	$(COMPILE)
	$(CTEST) --test-dir $(BUILD) --parallel $(JOBS)

test-tools:
	@scripts/setup.sh test

python: configure-python ## Build the Python module, for PYTHONPATH=build/release/python
	$(COMPILE) --target _core bin/shoal plugins

stubs: python ## Write python/shoal/_core.pyi anew, after a change to the bindings
	$(PYTHON) scripts/stubs.py $(BUILD)/python/shoal >$(BUILD)/_core.pyi
	mv $(BUILD)/_core.pyi python/shoal/

install: all ## Install the command, the library and its headers under PREFIX
	cmake --install $(BUILD) --prefix "$(PREFIX)" --strip
	cmake --install $(BUILD) --prefix "$(PREFIX)" --strip --component mpi

deb: all ## Make a Debian package of the same in dist/
	@scripts/setup.sh package
	cpack --config $(BUILD)/CPackConfig.cmake

wheel: configure-python ## Make a wheel that carries its libraries in dist/
	$(PYTHON) -m pip wheel --no-deps --wheel-dir dist .

bundle: all ## Pack the command, the GPU plug-in and the engine's tests with their libraries into dist/shoal.tar.xz
	@scripts/setup.sh package
	$(COMPILE) --target $(BUNDLED_TESTS)
	scripts/bundle.sh $(BUILD) dist/shoal.tar.xz shoal $(BUNDLED_TESTS)

check-install: all ## Install by each route into a temporary folder, and train a model there. ROUTES picks some
	@scripts/setup.sh package && scripts/setup.sh python
	scripts/check_install.sh $(ROUTES)

check-arm: ## Cross-compile for Arm, and run the tests of ops, kernels and the same bits on NEON under qemu-user
	@scripts/setup.sh build && scripts/setup.sh arm
	@cmake --preset arm --log-level=WARNING $(CMAKE_ARGS) >/dev/null
	cmake --build build/arm --parallel $(JOBS) --target ops_test kernels_test processors_test
	$(CTEST) --test-dir build/arm --parallel $(JOBS) --tests-regex '^(ops|kernels|processors)$$'

check-gpu: python ## On a GPU: run its tests, compute-sanitizer, and the benchmark beside PyTorch and JAX
	$(COMPILE) --target gpu_test
	$(WITH_MODULE) scripts/check_gpu.sh $(BUILD)/bin

count-gpu: all ## Count the bytes, launches and memory of a step of GPT-2 on a GPU; needs CUDA, but no card
	$(COMPILE) --target gpu_counts
	SHOAL_KERNEL_CACHE=$(BUILD)/counted-kernels $(BUILD)/bin/gpu_counts

check-jax: python ## Compare the Python module, and imported JAX models, with JAX
	@scripts/venv.sh jax tests/jax/requirements.txt
	$(WITH_MODULE) .cache/venv/jax/bin/python -m pytest -q tests/jax --ignore $(NEIGHBOURS) --hypothesis-seed=0 \
	  $(PYTEST_ARGS)

check-torch: python ## Compare imported PyTorch models with PyTorch
	@scripts/venv.sh torch tests/torch/requirements.txt
	$(WITH_MODULE) .cache/venv/torch/bin/python -m pytest -q tests/torch $(PYTEST_ARGS)

check-neighbours: python peers ## Run the Python module in one process with JAX and PyTorch
	$(WITH_MODULE) $(BENCH_PYTHON) -m pytest -q $(NEIGHBOURS) $(PYTEST_ARGS)

lint: configure-python lint-tools ## Check the format, and run ruff, mypy, shellcheck and clang-tidy
	@clang-format-19 --dry-run --Werror $(CPP_FILES)
	$(LINT_BIN)/ruff format --check $(PYTHON_FILES)
	$(LINT_BIN)/ruff check $(PYTHON_FILES)
	$(LINT_BIN)/mypy $(filter-out tests/%,$(PYTHON_FILES))
	shellcheck .ci/run $(call sources,\( -name '*.sh' -o -name '*.bash' \))
	$(COMPILE) --target protocols
	$(LINT_BIN)/python scripts/tidy.py $(BUILD) --jobs $(JOBS)

format: lint-tools ## Format all C++ and Python in place
	@clang-format-19 -i $(CPP_FILES)
	$(LINT_BIN)/ruff format $(PYTHON_FILES)

sanitize: ## Run the tests labelled `sanitize` under ASan with UBSan, then under TSan
	@scripts/setup.sh build
	scripts/sanitize.sh asan $(JOBS) $(CTEST)
	scripts/sanitize.sh tsan $(JOBS) $(CTEST)

bench: python peers ## Time Shoal against JAX and PyTorch, and against the machine's FMA peak
	$(COMPILE) --target fma_peak user_models
	$(WITH_MODULE) $(BENCH_PYTHON) bench/compare.py --bin $(BUILD)/bin $(BENCH_ARGS)
	@$(MAKE) --no-print-directory bench-language bench-sharding bench-serving bench-input bench-session

bench-language: all peers ## Download SmolLM2, and time LoRA, generation and chats against transformers; part of `make bench`
	$(COMPILE) --target fma_peak
	$(BENCH_PYTHON) bench/language.py --bin $(BUILD)/bin

bench-cores: python peers ## Measure the parallelism of steps, the cost of a collective among many devices, and one shard on two cores
	$(COMPILE) --target collectives
	$(WITH_MODULE) $(BENCH_PYTHON) bench/cores.py --bin $(BUILD)/bin $(BENCH_ARGS)

bench-sharding: python peers ## Time `jit` and `shard_map` on a mesh against JAX; part of `make bench`
	$(WITH_MODULE) $(BENCH_PYTHON) bench/sharding.py

bench-serving: all peers ## Time sweeps, and serving against FastAPI; part of `make bench`
	@test -d "$(DEMO_DATA)" || scripts/setup.sh demo
	$(BENCH_PYTHON) bench/serving.py --shoal $(SHOAL) --data "$(DEMO_DATA)" $(SERVING_BENCH_ARGS)

bench-input: all tensorflow ## Time the input pipelines against tf.data; part of `make bench`
	$(COMPILE) --target input_pipelines
	$(INPUT_BENCH_PYTHON) bench/input_compare.py --bin $(BUILD)/bin $(INPUT_BENCH_ARGS)

# TensorFlow's server listens on every interface, so it gets a network of its own.
bench-session: all tensorflow ## Time remote sessions against TensorFlow's; part of `make bench`
	$(COMPILE) --target sessions
	unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh \
	  $(INPUT_BENCH_PYTHON) bench/session_compare.py --bin $(BUILD)/bin $(INPUT_BENCH_ARGS)

fuzz: all ## Run libFuzzer on each parser of files, and on the graph decoder
	@scripts/setup.sh fuzz
	scripts/fuzz.sh $(JOBS) $(FUZZ_SECONDS) $(FUZZ_PARSERS)

bench-job: bench-cluster ## Measure overlap, balancing, recovery and compression between processes; needs root
	python3 bench/job.py --shoal $(SHOAL) --data "$(DEMO_DATA)" $(BENCH_ARGS)

bench-cluster: test-tools all peers ## Run jobs under Slurm, MPI and torchrun, through 1,000 faults, and on 16 hosts; part of `make bench-job`
	@scripts/setup.sh slurm
	@test -d "$(DEMO_DATA)" || scripts/setup.sh demo
	$(COMPILE) --target test_worker job_parts
	python3 bench/cluster.py --shoal $(SHOAL) --data "$(DEMO_DATA)" --torchrun $(abspath $(dir $(BENCH_PYTHON)))/torchrun $(CLUSTER_BENCH_ARGS)

bench-servers: all ## Measure accuracy, backup workers and failover on parameter servers
	@test -d "$(DEMO_DATA)" || scripts/setup.sh demo
	python3 bench/servers.py --shoal $(SHOAL) --data "$(DEMO_DATA)" $(BENCH_ARGS)

bench-mesh: all ## Measure the speed and memory of meshes, and the planner's errors; needs root
	@scripts/setup.sh test
	$(COMPILE) --target fma_peak
	python3 bench/mesh.py --shoal $(SHOAL) $(BENCH_ARGS)

check-tables: all ## Score the default mlp on tables against scikit-learn's boosted trees
	@scripts/setup.sh python && scripts/venv.sh tables bench/tables_requirements.txt
	.cache/venv/tables/bin/python bench/tables.py --shoal $(SHOAL) $(BENCH_ARGS)

check-pretrained: python peers ## Download SmolLM2, GPT-2 and two ResNets, and compare with transformers, PEFT and timm
	@test -d "$(DEMO_DATA)" || scripts/setup.sh demo
	$(WITH_MODULE) $(BENCH_PYTHON) bench/pretrained_check.py --shoal $(SHOAL) --data "$(DEMO_DATA)" $(BENCH_ARGS)

clean: ## Remove the builds. Runs and the Python environments in .cache/ stay
	rm -rf build dist

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

cudnn-frontend:
	@! command -v nvcc >/dev/null && [ ! -d /usr/local/cuda ] || \
	  { scripts/setup.sh python && scripts/venv.sh cuda src/backend/cuda/requirements.txt --no-deps; }

configure: cudnn-frontend
	@scripts/setup.sh build
	@cmake --preset release --log-level=WARNING $(CMAKE_ARGS) >/dev/null

configure-python: cudnn-frontend
	@scripts/setup.sh build && scripts/setup.sh python
	@scripts/venv.sh python python/requirements.txt
	@cmake --preset release --log-level=WARNING -DSHOAL_BUILD_PYTHON=ON -DPython_EXECUTABLE="$(CURDIR)/$(PYTHON)" \
	  $(CMAKE_ARGS) >/dev/null

lint-tools:
	@scripts/setup.sh lint
	@scripts/venv.sh lint scripts/lint-requirements.txt

peers:
	@test "$(origin BENCH_PYTHON)" != file || { scripts/setup.sh bench && scripts/venv.sh bench bench/requirements.txt; }

tensorflow:
	@test "$(origin INPUT_BENCH_PYTHON)" != file || \
	  { scripts/setup.sh bench && scripts/venv.sh bench-input bench/input_requirements.txt; }
