# make demo, tool, splatting, finetune, test, bench, lint and wheel each set up what they need first.
#
#   TORCH=system  use the torch that $(PYTHON) already has, instead of installing one
#   PHOTO=path    the demo's photograph
#   SCENE=path    the COLMAP scene for make splatting
#   DATA=path     the text, JSON, CSV or Parquet file for make finetune
#   ARGS=...      more arguments for pytest, the benchmarks, a trainer or the wheels

PYTHON ?= python3
TORCH ?= 2.11.0

# An idle thread that spins would take a core from the other test worker.
QUIET_THREADS := OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1

# Exported rather than pasted into the recipe, so any characters in the path survive the shell.
override PHOTO := $(value PHOTO)
override SCENE := $(value SCENE)
override DATA := $(value DATA)
export PHOTO SCENE DATA

.PHONY: demo tool splatting finetune test bench lint format build clean
.PHONY: environment tool-environment splatting-environment finetune-environment
.PHONY: readers-environment optional-tool
.PHONY: wheel check-wheel sdist

demo: build optional-tool
	@.venv/bin/python -m examples.demo $${PHOTO:+"--photo=$$PHOTO"}

tool: tool-environment
	@scripts/build_tool.sh

.PHONY: deb
deb: tool
	@scripts/build_deb.sh

splatting: build splatting-environment
	@.venv/bin/python -m examples.splatting $(ARGS) $${SCENE:+-- "$$SCENE"}

finetune: build finetune-environment
	@.venv/bin/python -m examples.finetune $(ARGS) $${DATA:+-- "$$DATA"}

test: build optional-tool $(if $(filter system,$(TORCH)),,readers-environment)
	.venv/bin/python -m cmake --build build --target onepass_cpp_tests
	if [ -x build/tool/onepass-isp ]; then cmake --build build/tool --target onepass_fit_tests; fi
	$(QUIET_THREADS) .venv/bin/python -m pytest -n 2 --dist loadfile $(ARGS)

bench: build
	.venv/bin/python -m benchmarks $(ARGS)

lint: environment tool-environment
	scripts/lint.sh

format: environment
	scripts/lint.sh --fix

wheel:
	@"$(PYTHON)" -m scripts.wheels.build $(ARGS)

check-wheel:
	@$(QUIET_THREADS) "$(PYTHON)" -m scripts.wheels.check $(ARGS)

sdist:
	@scripts/build_sdist.sh "$(PYTHON)"

build: environment
	@scripts/build.sh

environment:
	@scripts/set_up.sh "$(PYTHON)" "$(TORCH)"

tool-environment:
	@scripts/set_up_tool.sh

# TORCH=system has to work offline, so it installs nothing for the tool.
optional-tool: build
	@scripts/build_optional_tool.sh $(if $(filter system,$(TORCH)),--offline)

# Only the photo tool's tests use these, and like the tool they are optional.
readers-environment: optional-tool
	@scripts/add_requirements.sh readers
	@[ ! -x build/tool/onepass-isp ] || scripts/set_up_readers.sh || \
	  echo "The tests that need those packages will be skipped."

# Without these packages, make test skips the splatting example.
splatting-environment: environment
	@scripts/add_requirements.sh splatting

# Without these, it skips the fine-tuning example and the patch for transformers.
finetune-environment: environment
	@scripts/add_requirements.sh finetune

clean:
	rm -rf .venv build
