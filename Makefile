PYTHON ?= python3
BIN := .venv/bin
TORCH ?= torch==2.13.0
DEVICE ?= cuda
GPU_PYTHON ?= 3.12
OUT ?= gpu-check
# The oldest that orch can join, and the oldest that it can start. `make test` has the newest.
RAYS ?= 2.31.0 2.52.0
QUIET := -qq
SOURCES := agent analysis storage workers orchestrator
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: setup minio helm prometheus demo test test-unit test-slow lint docs lock bench bench-faults soak test-install test-k8s
.PHONY: bench-endings bench-compare bench-watch test-agent test-frameworks test-sglang test-trackers
.PHONY: test-ray gpu-wheels gpu-check

# Tests start orch hundreds of times, and under PYTHONDONTWRITEBYTECODE each would compile it.
setup: .venv/installed
	@$(BIN)/python -m compileall -q $(SOURCES)

# An old pip takes minutes to resolve s3fs beside boto3.
.venv/installed: pyproject.toml
	@echo 'Installing orch, torch and the test tools into .venv. The first time, this takes minutes.'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -qq --upgrade pip
	$(BIN)/pip install $(QUIET) '$(TORCH)' --editable '.[dev]'
	touch $@

minio:
	@scripts/conda-tool minio minio-server

helm:
	@scripts/conda-tool helm kubernetes-helm

# Debian's package, since conda-forge's has no promtool. It is only unpacked, so no service starts.
prometheus:
	@command -v promtool >/dev/null || test -x .tools/prometheus/usr/bin/promtool || { \
	  mkdir -p .tools/prometheus && cd .tools/prometheus && \
	  apt-get download -qq prometheus && dpkg-deb --extract *.deb . && rm *.deb; }

demo: QUIET :=
demo: setup
	$(BIN)/orch demo

test: setup
	@scripts/conda-tool minio minio-server || echo "No MinIO: moto's server will stand in for it."
	@scripts/conda-tool helm kubernetes-helm || echo "No Helm: the chart's tests will fail."
	$(PYTEST) -m 'not slow'

test-slow: setup minio prometheus
	$(PYTEST) -m slow

test-unit: setup
	$(PYTEST) tests/unit

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/python scripts/cli_reference.py

lock: setup
	$(BIN)/pip install -qq uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
	  --extra gcs --extra azure --output-file image-requirements.txt pyproject.toml

bench: setup minio .tools/frameworks/installed
	status=0; for file in benchmarks/bench_*.py; do \
	  $(BIN)/python -m benchmarks.$$(basename $$file .py) || status=1; done; exit $$status

bench-faults: setup .tools/frameworks/installed
	status=0; for options in --paced '--healthy 0' '--faulty 0 --healthy 20 --sessions 4' \
	  '--history --faulty 40 --healthy 20 --sessions 5'; do \
	  $(BIN)/python -m benchmarks.faults $$options || status=1; done; \
	JOB_PYTHON=$(CURDIR)/.tools/frameworks/bin/python $(BIN)/python -m benchmarks.faults.frameworks \
	  && exit $$status

soak: setup
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.soak_injection

bench-compare: setup
	$(BIN)/python -m benchmarks.compare --busy --jobs 5
	$(BIN)/python -m benchmarks.compare

bench-endings: setup
	$(BIN)/python -m benchmarks.endings

bench-watch: setup minio
	$(BIN)/python -m benchmarks.watch

test-agent: setup
	for python in $(PYTHONS); do JOB_PYTHON=$$python $(BIN)/pytest tests/*/agent || exit; done

.tools/frameworks/installed: tests/frameworks/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -qq --upgrade pip
	$(@D)/bin/pip install -qq '$(TORCH)' --requirement $<
	touch $@

# SGLang's own list of dependencies has a dozen packages of GPU kernels.
.tools/sglang/installed: tests/sglang/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -qq --upgrade pip
	$(@D)/bin/pip install -qq --requirement $<
	$(@D)/bin/pip install -qq --no-deps sglang==1.0.1
	touch $@

test-sglang: setup .tools/sglang/installed
	JOB_PYTHON=$(CURDIR)/.tools/sglang/bin/python $(BIN)/pytest tests/sglang/test_*.py

test-frameworks: setup .tools/frameworks/installed test-sglang
	JOB_PYTHON=$(CURDIR)/.tools/frameworks/bin/python $(BIN)/pytest tests/frameworks/test_*.py

.tools/trackers/installed: pyproject.toml tests/trackers/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -qq --upgrade pip
	$(@D)/bin/pip install -qq --editable '.[mlflow,wandb]' --requirement tests/trackers/requirements.txt
	touch $@

test-trackers: .tools/trackers/installed
	.tools/trackers/bin/pytest tests/trackers/test_*.py

# These two need no `make setup`: the second runs with the GPU machine's own Python and torch.
gpu-wheels:
	rm -rf .wheels
	$(PYTHON) -m pip download -qq --only-binary=:all: --python-version $(GPU_PYTHON) --dest .wheels \
	  --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
	  --requirement benchmarks/gpu_check/requirements.txt
	test "$$(cat .wheels/*.whl | wc -c)" -le 58000000

gpu-check: SITE := $(CURDIR)/.cache/gpu-check
gpu-check: INSTALL = $(PYTHON) -m pip install -qq --no-index --no-deps
gpu-check:
	@test -d .wheels || { echo 'Run `make gpu-wheels` first, on a machine that reaches PyPI.'; exit 2; }
	rm -rf $(SITE) $(SITE)-orch
	$(INSTALL) --target $(SITE) .wheels/*.whl
	PYTHONPATH=$(SITE) $(INSTALL) --no-build-isolation --target $(SITE)-orch .
	PATH="$(SITE)-orch/bin:$(SITE)/bin:$$PATH" PYTHONPATH=$(SITE)-orch:$(SITE) \
	  $(PYTHON) -m benchmarks.gpu_check --device $(DEVICE) --out $(OUT) $(CHECKS)

test-ray: setup minio
	tests/ray/run $(RAYS)

test-install: setup
	tests/install/run $(PYTHONS)

test-k8s: helm
	PATH="$$PATH:$(CURDIR)/.tools/helm/bin" tests/k8s/run
