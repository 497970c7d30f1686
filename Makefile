PYTHON ?= $(shell for p in python3 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null \
	&& echo $$p && break; done)
BIN := .venv/bin

# Users' values reach the recipes through the environment, so the shell never parses them.
export SLA MODEL BUDGET WORKLOAD RATE VLLM VLLM_MODEL

# The tests start Python hundreds of times, and each start takes twice as long without cached bytecode.
# It is kept in one place, since tests copy model folders while Triton imports from them.
lint test test-gpu test-vllm: export PYTHONDONTWRITEBYTECODE :=
lint test test-gpu test-vllm: export PYTHONPYCACHEPREFIX := $(CURDIR)/.venv/pycache

# With GPU=1, the containers get this machine's GPUs. With VLLM_MODEL=NAME, vLLM takes Triton's place.
COMPOSE := docker compose --file docker/compose.yaml $(if $(GPU),--file docker/compose.gpu.yaml) \
	$(if $(value VLLM_MODEL),--file docker/compose.vllm.yaml)
MEASURING = --sla "$${SLA:-chat}" $${MODEL:+--model "$$MODEL"} $${BUDGET:+--budget "$$BUDGET"}
TUNE = tune $(MEASURING)

.PHONY: tune verify serve tools test test-gpu test-vllm install-gpu lint bench lock docker-build docker-up docker-down docker-tune

tune: .venv/.installed
	@exec $(BIN)/headway $(TUNE) $${WORKLOAD:+--workload "$$WORKLOAD"} $(ARGS)

verify: .venv/.installed
	@exec $(BIN)/headway verify $(MEASURING) $${WORKLOAD:+--workload "$$WORKLOAD"} $${RATE:+--rate "$$RATE"} $(ARGS)

serve: .venv/.installed
	@exec $(BIN)/headway serve $${SLA:+--sla "$$SLA"} $${MODEL:+--model "$$MODEL"} $(ARGS)

# The programs that some tests need, which are skipped without them.
tools:
	.ci/tools

# Many tests wait on a server, so three processes keep two cores busy.
test: .venv/.installed-dev
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

# Here a missing GPU is a failure, where `make test` skips.
test-gpu: install-gpu
	HEADWAY_TEST_GPU=1 $(BIN)/pytest -m gpu $(ARGS)

# Against the vLLM that VLLM names, or the one on the PATH. With neither, it installs a CPU build.
test-vllm: .venv/.installed-dev
	@command -v "$${VLLM:-vllm}" >/dev/null || .ci/vllm $(PYTHON)
	$(BIN)/pytest -m vllm tests/vllm $(ARGS)

install-gpu: .venv/.installed-gpu

docker-build: docker/.env
	$(COMPOSE) build

docker-up: docker/.env
	$(COMPOSE) up --build --wait

docker-down: docker/.env
	$(COMPOSE) down

# The serving replica is stopped first, since it would share the device. `make docker-up` serves the result.
docker-tune: docker/.env
	$(COMPOSE) stop triton
	$(COMPOSE) run --build --rm --no-deps $${WORKLOAD:+--volume "$$(dirname "$$(realpath "$$WORKLOAD")"):/workload:ro"} \
		triton $(TUNE) $${WORKLOAD:+--workload "/workload/$$(basename "$$(realpath "$$WORKLOAD")")"} \
		--triton-binary /opt/tritonserver/bin/tritonserver $(ARGS)

docker/.env:
	@umask 077 && for key in HEADWAY_ADMIN_KEY HEADWAY_KEY; do \
		echo "$$key=$$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')"; done > $@

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

# Pins what is installed in .venv. The build tag of torch is left to the machine.
lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > requirements.lock

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Headway needs Python 3.11 or 3.12: install one, or set PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv .venv

# The lock file is a constraint, so that torch can bring the libraries of its own build.
# An install compiles the LLM's native step.
INSTALLED_FROM := pyproject.toml requirements.lock $(wildcard control_plane/engine/runtimes/native/c/*)
.venv/.installed: $(INSTALLED_FROM) | $(BIN)/pip
	@echo "Installing Headway into .venv" >&2
	@$(BIN)/pip install --quiet --no-compile -c requirements.lock -e . >&2
	@touch $@

.venv/.installed-dev: $(INSTALLED_FROM) | $(BIN)/pip
	@echo "Installing Headway and its development tools into .venv" >&2
	@$(BIN)/pip install --quiet --no-compile -c requirements.lock -e '.[dev]' >&2
	@touch $@ .venv/.installed

# onnxruntime-gpu has the same files as onnxruntime, so it must be written last.
.venv/.installed-gpu: .venv/.installed-dev
	@$(BIN)/python -c 'from control_plane.gpus import gpus; raise SystemExit(not gpus() and "No NVIDIA GPU was found.")'
	@echo "Installing the gpu extra into .venv" >&2
	@$(BIN)/pip install --quiet --no-compile -c requirements.lock -e '.[gpu]' >&2
	@$(BIN)/pip install --quiet --no-compile --force-reinstall --no-deps "$$($(BIN)/pip freeze | grep -i '^onnxruntime.gpu==')" >&2
	@touch $@
