# make demo, splatting, finetune, test, bench and lint each set up what they need first.
#
#   TORCH=system  use the torch that $(PYTHON) already has, instead of installing one
#   PHOTO=path    the demo's photograph
#   SCENE=path    the COLMAP scene for make splatting
#   DATA=path     the text or JSON Lines file for make finetune
#   ARGS=...      more arguments for pytest, the benchmarks or a trainer

PYTHON ?= python3
TORCH ?= 2.11.0

# Exported rather than pasted into the recipe, so any characters in the path survive the shell.
override PHOTO := $(value PHOTO)
override SCENE := $(value SCENE)
override DATA := $(value DATA)
export PHOTO SCENE DATA

.PHONY: demo splatting finetune test bench lint format build clean
.PHONY: environment splatting-environment finetune-environment

demo: build
	@.venv/bin/python -m examples.demo $${PHOTO:+"--photo=$$PHOTO"}

splatting: build splatting-environment
	@.venv/bin/python -m examples.splatting $(ARGS) $${SCENE:+-- "$$SCENE"}

finetune: build finetune-environment
	@.venv/bin/python -m examples.finetune $(ARGS) $${DATA:+-- "$$DATA"}

test: build
	.venv/bin/python -m cmake --build build --target onepass_cpp_tests
	.venv/bin/python -m pytest $(ARGS)

bench: build
	.venv/bin/python -m benchmarks $(ARGS)

lint: environment
	scripts/lint.sh

format: environment
	scripts/lint.sh --fix

build: environment
	@scripts/build.sh

environment:
	@scripts/set_up.sh "$(PYTHON)" "$(TORCH)"

# Without these packages, make test skips the splatting example.
splatting-environment: environment
	@.venv/bin/python -m pip install --quiet --disable-pip-version-check -r requirements-splatting.txt

# Without these, it skips the fine-tuning example and the patch for transformers.
finetune-environment: environment
	@.venv/bin/python -m pip install --quiet --disable-pip-version-check -r requirements-finetune.txt

clean:
	rm -rf .venv build
