# Short names for the CMake build and the checks. docs/dev/development.md describes them.

BUILD ?= build
VENV ?= .venv
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=
ifeq ($(origin NVCC),undefined)
NVCC := $(shell sh cmake/find_nvcc.sh)
endif
ifeq ($(DEVICE),cpu)
CUDA_ARCHITECTURES ?=
HIP_ARCHITECTURES ?=
endif
# A GPU that cannot be built for stops the build, unless another can, or the user has chosen.
ifeq ($(origin CUDA_ARCHITECTURES),undefined)
CUDA_ARCHITECTURES := $(shell sh cmake/detect_cuda.sh '$(NVCC)')
DETECTED := $(.SHELLSTATUS)
endif
ifeq ($(origin HIP_ARCHITECTURES),undefined)
HIP_ARCHITECTURES := $(shell sh cmake/detect_hip.sh)
DETECTED := $(if $(DETECTED),$(DETECTED) $(.SHELLSTATUS))
endif
UNUSABLE_GPU := $(if $(CUDA_ARCHITECTURES)$(HIP_ARCHITECTURES),,$(filter-out 0,$(DETECTED)))
DEVICE ?= $(if $(CUDA_ARCHITECTURES),cuda,$(if $(HIP_ARCHITECTURES),hip,cuda))
FUZZ_SECONDS ?= 600
FUZZ_CXX ?= $(firstword $(shell command -v clang++-22) clang++)
# Recent releases skip system headers, which saves more than half of the time.
CLANG_TIDY ?= $(firstword $(shell command -v clang-tidy-22) clang-tidy)
SANITIZERS ?= address thread
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Explain in three sentences why the sky is blue.

ALL_CUDA_ARCHITECTURES := 80;89;90a;100;120f
WHEEL_ARCHITECTURES ?= $(ALL_CUDA_ARCHITECTURES)
ALL_HIP_cdna := gfx90a;gfx942;gfx950
ALL_HIP_rdna := gfx1100;gfx1151;gfx1201
SOURCES = $(shell find src include examples tests bench -regex '.*\.\(h\|cpp\|cu\|cuh\|hip\)')
PYTHON := $(if $(VENV),$(VENV)/bin/python,python3)
PYTEST := NYBBLE_BUILD_DIR='$(abspath $(BUILD))' $(PYTHON) -m pytest
TEST_TOOLS := $(if $(VENV),$(VENV)/test-tools)
ORACLE_TOOLS := $(if $(VENV),$(VENV)/oracle-tools)
ECOSYSTEM_TOOLS := $(if $(VENV),$(VENV)/ecosystem-tools)
AGENT_TOOLS := $(if $(VENV),$(VENV)/agent-tools)
BROWSER_TOOLS := $(if $(VENV),$(VENV)/browser-tools)
FLA_TOOLS := $(if $(VENV),$(VENV)/fla-tools)
SANITIZER := '$(dir $(NVCC))compute-sanitizer' --error-exitcode 1
# This machine's SIMD target is enough to check threads and memory, and compiles much sooner.
SANITIZE_FLAGS := -O1 -g1 -fno-sanitize-recover=all -march=native -DHWY_COMPILE_ONLY_STATIC
FUZZ_FLAGS := -fsanitize=fuzzer-no-link,address,undefined -D_GLIBCXX_ASSERTIONS \
  -DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
SANITIZED_TESTS := $(addprefix tests/client/test_,faults.py operations.py load.py)
comma := ,
MAKEFLAGS += --no-print-directory
# With relative paths in ccache's keys, a build of another copy of the tree finds these objects.
export CCACHE_BASEDIR ?= $(CURDIR)
WITH_PYTHON := -DNYBBLE_PYTHON=ON \
  -DPython_EXECUTABLE='$(if $(VENV),$(abspath $(PYTHON)),$(shell command -v python3))'

# $(call configure,FOLDER,CUDA_ARCHITECTURES,HIP_ARCHITECTURES). A folder keeps its first generator.
configure = CUDACXX='$(NVCC)' cmake -S . -B '$(1)' -DNYBBLE_CUDA_ARCHITECTURES='$(2)' \
  -DNYBBLE_HIP_ARCHITECTURES='$(3)' \
  $(if $(wildcard $(1)/CMakeCache.txt),,$(if $(shell command -v ninja),-G Ninja)) $(CMAKE_FLAGS)
configure_for_this_machine = $(if $(UNUSABLE_GPU),$(error This machine's GPU cannot be built for, \
  as said above. To build for the CPU alone, add DEVICE=cpu)) \
  $(call configure,$(BUILD),$(CUDA_ARCHITECTURES),$(HIP_ARCHITECTURES))
compile = cmake --build '$(1)' --parallel $(JOBS) --target $(2)
# One shell word, whatever quotes and dollar signs the variable holds.
quoted = '$(subst ','\'',$(value $(1)))'

.PHONY: nybble configure everything run test test-oracle test-ecosystem test-sanitizers test-gpu
.PHONY: library python test-packages test-gpu-cuda test-gpu-hip test-twins test-agents test-browser wheel
.PHONY: all-targets all-cuda-targets all-hip-targets all-hip-cdna all-hip-rdna fuzz lint format tools check
.NOTPARALLEL:
unexport MODEL PROMPT

nybble: configure
	$(call compile,$(BUILD),nybble)

configure:
	$(configure_for_this_machine)

everything: configure
	$(call compile,$(BUILD),all)

library: configure
	$(call compile,$(BUILD),nybble_program)

python: $(TEST_TOOLS)
	$(configure_for_this_machine) $(WITH_PYTHON)
	$(call compile,$(BUILD),nybble_python)

wheel:
	CUDACXX='$(NVCC)' CUDA_ARCHITECTURES='$(WHEEL_ARCHITECTURES)' CMAKE_ARGS='$(CMAKE_FLAGS)' \
	  CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) sh cmake/make_wheel.sh '$(BUILD)/wheel' dist

# So small a model can repeat itself to the end of its context, hence the limit.
run: nybble
	'$(BUILD)/nybble' run $(call quoted,MODEL) --quantize nvfp4 --max-tokens 256 $(if $(filter cpu,$(DEVICE)),--device cpu) -p $(call quoted,PROMPT)

test: python everything
	ctest --test-dir '$(BUILD)' --parallel $(JOBS) --output-on-failure --no-tests=error
	$(PYTEST) tests $(addprefix --ignore tests/,oracle torch ecosystem kernels packaging browser)

check:
	BUILD='$(BUILD)' .ci/run --all

test-packages: nybble library $(TEST_TOOLS)
	$(PYTEST) tests/packaging

test-oracle: python nybble $(ORACLE_TOOLS)
	$(call compile,$(BUILD),media_driver)
	$(PYTEST) tests/oracle tests/torch

test-ecosystem: nybble $(ECOSYSTEM_TOOLS)
	$(PYTEST) tests/ecosystem --ignore tests/ecosystem/agents

test-agents: nybble $(AGENT_TOOLS)
	$(if $(VENV),PATH="$$PATH:"'$(abspath $(VENV))/aider/bin') $(PYTEST) tests/ecosystem/agents

test-browser: nybble $(BROWSER_TOOLS)
	$(PYTEST) tests/browser

test-sanitizers: $(SANITIZERS:%=test-sanitizer-%)

test-sanitizer-%: $(TEST_TOOLS)
	$(call configure,$(BUILD)/$*,) -DCMAKE_BUILD_TYPE=Sanitize \
	  -DCMAKE_CXX_FLAGS='$(SANITIZE_FLAGS) -fsanitize=$(subst address,address$(comma)undefined,$*)'
	$(call compile,$(BUILD)/$*,nybble server_test engine_test ranks_test)
	ctest --test-dir '$(BUILD)/$*' --output-on-failure --no-tests=error -R '^(server|engine|ranks)$$'
	NYBBLE_BUILD_DIR='$(abspath $(BUILD))/$*' $(PYTHON) -m pytest $(SANITIZED_TESTS)

test-gpu:
	$(MAKE) test-gpu-$(DEVICE)

# The Python tests marked gpu need CUDA's torch.
test-gpu-hip: everything
	'$(BUILD)/nybble' selftest --device hip
	'$(BUILD)/hip_test'

# racecheck reports hazards inside one of cuBLASLt's kernels. With its own --kernel-name filter, the
# first cuBLASLt launch ends in an internal error of the tool, so selftest leaves them out.
test-gpu-cuda: python everything $(ORACLE_TOOLS) $(FLA_TOOLS)
	'$(BUILD)/nybble' selftest --device cuda
	$(SANITIZER) --tool memcheck '$(BUILD)/nybble' selftest --device cuda --quick
	$(SANITIZER) --tool racecheck '$(BUILD)/nybble' selftest --device cuda --quick --exclude cublaslt
	'$(BUILD)/cuda_test'
	$(if $(filter 90a,$(subst ;, ,$(CUDA_ARCHITECTURES))),$(MAKE) test-twins)
	NYBBLE_SANITIZER='$(dir $(NVCC))compute-sanitizer' \
	  $(PYTEST) tests -m gpu $(addprefix --ignore tests/,ecosystem torch browser)
	PYTHONPATH='$(VENV)/fla' $(PYTEST) tests/torch -m gpu

# Other NVIDIA GPUs' kernels and plans, on a Hopper GPU.
test-twins: everything
	'$(BUILD)/other_gpus_test'
	NYBBLE_QUICK=1 $(SANITIZER) --tool memcheck '$(BUILD)/other_gpus_test' --gtest_filter='*Conforms*'
	NYBBLE_QUICK=1 $(SANITIZER) --tool racecheck '$(BUILD)/other_gpus_test' --gtest_filter='*Conforms*'

all-targets: all-cuda-targets all-hip-targets

all-hip-targets: all-hip-cdna all-hip-rdna

all-hip-cdna all-hip-rdna: all-hip-%: $(TEST_TOOLS)
	$(call configure,$(BUILD)/$@,,$(ALL_HIP_$*))
	$(call compile,$(BUILD)/$@,hip_host_test)
	'$(BUILD)/$@/hip_host_test'
	NYBBLE_BUILD_DIR='$(abspath $(BUILD))/$@' $(PYTHON) -m pytest tests/kernels/hip

all-cuda-targets: $(TEST_TOOLS)
	$(call configure,$(BUILD)/all-targets,$(ALL_CUDA_ARCHITECTURES))
	$(call compile,$(BUILD)/all-targets,nybble_cuda)
	NYBBLE_BUILD_DIR='$(abspath $(BUILD))/all-targets' $(PYTHON) -m pytest tests/kernels/cuda

fuzz: $(TEST_TOOLS)
	$(call configure,$(BUILD)/fuzzers,) -DCMAKE_BUILD_TYPE=Sanitize -DCMAKE_CXX_COMPILER='$(FUZZ_CXX)' \
	  -DCMAKE_CXX_FLAGS='$(SANITIZE_FLAGS) $(FUZZ_FLAGS)'
	$(call compile,$(BUILD)/fuzzers,fuzzers)
	$(PYTHON) tests/fuzz/fuzz.py --build '$(BUILD)/fuzzers' --seconds $(FUZZ_SECONDS)

# clang-tidy cannot read nvcc's command lines, so it gets those of a CPU-only build.
lint: $(TEST_TOOLS)
	@clang-format --dry-run --Werror $(SOURCES)
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy
	$(call configure,$(BUILD)/lint,) $(WITH_PYTHON)
	@$(PYTHON) cmake/tidy.py '$(CLANG_TIDY)' '$(BUILD)/lint' $(JOBS) $(filter %.cpp,$(SOURCES))

format: $(TEST_TOOLS)
	@clang-format -i $(SOURCES)
	$(PYTHON) -m ruff check --select I --fix
	$(PYTHON) -m ruff format

tools: $(ORACLE_TOOLS)

ifneq ($(VENV),)
$(TEST_TOOLS): tests/requirements.txt cmake/requirements.txt
	python3 -m venv '$(VENV)'
	$(PYTHON) -m pip install -q --disable-pip-version-check -r $<
	touch '$@'

$(ORACLE_TOOLS): tests/oracle/requirements.txt $(TEST_TOOLS)
	$(PYTHON) -m pip install -q --no-compile --disable-pip-version-check -r $<
	touch '$@'

# In a folder of its own, since transformers would take its kernels in place of the plain ones.
$(FLA_TOOLS): tests/torch/requirements.txt $(ORACLE_TOOLS)
	$(PYTHON) -m pip install -q --disable-pip-version-check --no-deps -U --target '$(VENV)/fla' -r $<
	touch '$@'

# aider pins its own versions of the tests' packages, so it gets an environment of its own.
$(AGENT_TOOLS): $(addprefix tests/ecosystem/agents/,requirements.txt aider.txt) $(TEST_TOOLS)
	$(PYTHON) -m pip install -q --no-compile --disable-pip-version-check -r $<
	python3 -m venv '$(VENV)/aider'
	'$(VENV)/aider/bin/pip' install -q --no-compile --disable-pip-version-check -r $(word 2,$^)
	touch '$@'

$(BROWSER_TOOLS): tests/browser/requirements.txt $(TEST_TOOLS)
	$(PYTHON) -m pip install -q --disable-pip-version-check -r $<
	touch '$@'

$(ECOSYSTEM_TOOLS): tests/ecosystem/requirements.txt $(ORACLE_TOOLS)
	$(PYTHON) -m pip install -q --disable-pip-version-check -r $<
	touch '$@'
endif
