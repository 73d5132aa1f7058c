# make demo, make test, make bench and make lint each set up what they need first.
#
#   TORCH=system  use the torch that $(PYTHON) already has, instead of installing one
#   PHOTO=path    the demo's photograph
#   ARGS=...      more arguments for pytest or the benchmarks

PYTHON ?= python3
TORCH ?= 2.11.0

# Exported rather than pasted into the recipe, so any characters in the path survive the shell.
override PHOTO := $(value PHOTO)
export PHOTO

.PHONY: demo test bench lint format build environment clean

demo: build
	@.venv/bin/python -m examples.demo $${PHOTO:+"--photo=$$PHOTO"}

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

clean:
	rm -rf .venv build
