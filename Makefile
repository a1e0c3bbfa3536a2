PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin

.PHONY: run test test-installs check-gpu lint bench soak
run: .venv/installed
	$(BIN)/deformserve serve $(ARGS)

# OpenMP's idle threads would otherwise spin on the core that the other test process needs.
test: .venv/installed
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-installs: .venv/installed
	$(BIN)/pytest --timeout 3600 tests/deployment/installs.py $(ARGS)

# A GPU host may have no network, so nothing is installed if there is no .venv and $(PYTHON) can import the project.
check-gpu:
	@if [ ! -d .venv ] && $(PYTHON) -c 'import deformserve.cli' 2>/dev/null; then python=$(PYTHON); \
	else $(MAKE) .venv/installed && python=$(BIN)/python; fi && $$python -m benchmarks.gpu_check $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.ci/src $(BIN)/lint-imports

# IMAGES is a directory of images. MMDETECTION is the Python of an environment with mmdet, and is optional.
bench: export BENCHMARK_IMAGES = $(IMAGES)
bench: .venv/installed
	mkdir -p build
	$(BIN)/python -m benchmarks.decoding
	$(BIN)/python -m benchmarks.detector
	$(BIN)/python -m benchmarks.throughput
	$(if $(MMDETECTION),$(BIN)/python -m benchmarks.imported $(MMDETECTION),@echo "Skipping MMDetection: set MMDETECTION")
	$(BIN)/python -m benchmarks.sizes
	$(BIN)/python -m benchmarks.operators
	$(BIN)/python -m benchmarks.pooling
	$(BIN)/python -m benchmarks.features
	$(BIN)/python -m benchmarks.interfaces --rounds 5
	$(BIN)/python -m benchmarks.faster_rcnn
	$(BIN)/python -m benchmarks.spp_net
	$(BIN)/python -m benchmarks.service
	$(BIN)/python -m benchmarks.front
	$(BIN)/python -m benchmarks.overload
	$(BIN)/python -m benchmarks.servers --plot build/latency.svg

soak: .venv/installed
	$(BIN)/python -m benchmarks.soak $(ARGS)

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet 'uv==0.14.*'

.venv/installed: pyproject.toml uv.lock | $(UV)
	$(UV) sync --frozen
	touch $@
