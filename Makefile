# Every target makes the virtual environment that it needs, from Python 3.11 or newer.

PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
DEMO ?= build/demo

export PATH := $(BIN):$(PATH):$(CURDIR)/.tools/bin
export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1
unexport PYTHONDONTWRITEBYTECODE

# $(call environment,FOLDER,REQUIREMENTS). Bytecode is left to the first import, which most modules
# never see.
define environment
@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	"GraphKiln needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
$(PYTHON) -m venv $1
$1/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
	--constraint constraints.txt $2
@touch $1/.installed
endef

.PHONY: help install redis demo demo-farm demo-install
.PHONY: test lint format docs docs-check wheel-check clean
.PHONY: tensorflow-check runtime-check test-aarch64 corpus benchmarks
.PHONY: conda-check soak random-graphs conformance node-tests

help: ## List the targets.
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-17s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

install: $(INSTALLED) ## Install GraphKiln and the development tools into .venv.

$(INSTALLED): pyproject.toml constraints.txt
	$(call environment,$(VENV),--editable '.[dev]')

$(DEMO)/.installed: pyproject.toml constraints.txt
	$(call environment,$(DEMO),--editable . 'tokenizers==1.*')

redis: ## Get a redis-server, if none is on PATH.
	@scripts/get-redis

demo: demo-install ## Make MiniLM faster within an error budget, and time it beside ONNX Runtime.
	$(DEMO)/bin/python examples/passages.py out
	$(DEMO)/bin/graphkiln compile hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx -o out/minilm.kiln \
		--dim batch_size=1 --dim sequence_length=64 \
		--precision auto --metric cosine --tolerance 0.005 --data out/seen.npz
	$(DEMO)/bin/python examples/race.py out/minilm.kiln out/unseen.npz

demo-farm: demo-install ## Compile MiniLM in three shapes as a batch, and time each on the farm.
	@scripts/get-redis || echo "Going on without Redis: the stages will run in local processes."
	$(DEMO)/bin/graphkiln submit examples/batch.yaml --wait -o out

demo-install: $(DEMO)/.installed ## Install only what the demos need, and check its size.
	@scripts/check-size $(DEMO) 800

test: lint redis ## Run ruff, mypy, import-linter and pytest.
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(PYTEST_FLAGS)

lint: $(INSTALLED) ## Run ruff, mypy and import-linter.
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED) ## Format the code and sort its imports.
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

docs: $(INSTALLED) ## Write the manual's tables of options and operators, and the manifest's schema.
	$(BIN)/python -m scripts.write_tables
	$(BIN)/python -m graphkiln.tasks.manifest.schema > docs/batch.schema.json

docs-check: $(INSTALLED) redis ## Run the manual's examples, and follow its links.
	$(BIN)/python -m scripts.check_docs

wheel-check: ## Install from a wheel and from git, and run a batch outside the checkout.
	scripts/check-install $(PYTHON)

conda-check: redis ## Run a batch on conda-forge's Python, and one with spawned processes.
	scripts/check-conda

soak: $(INSTALLED) redis ## Build 1,000 models under 100 faults, and check each one.
	$(BIN)/python -m benchmarks.farm_faults

tensorflow-check: $(INSTALLED) ## Compile seven Keras models in both formats, and time them beside TensorFlow.
	$(BIN)/python -m benchmarks.tensorflow_check

runtime-check: $(INSTALLED) ## Install the runtime alone, and run MiniLM from threads and in cycles.
	scripts/check-runtime $(BIN)/python

test-aarch64: $(INSTALLED) ## Run the kernels' tests under qemu-user, for aarch64 and each Graviton.
	scripts/test-aarch64

node-tests: $(INSTALLED) ## Run all of ONNX's node tests; pytest runs a sample.
	$(BIN)/python -m benchmarks.node_tests -j 2

random-graphs: $(INSTALLED) ## Check 5,000 random graphs against ONNX Runtime.
	$(BIN)/python -m tests.random_graphs 5000

conformance: $(INSTALLED) ## Check real models at several shapes, without fallback. Needs the corpus.
	$(BIN)/python -m benchmarks.conformance

corpus: ## Download and export the benchmarks' models.
	$(PYTHON) -m venv build/corpus-tools
	build/corpus-tools/bin/pip install --quiet --requirement benchmarks/requirements-corpus.txt
	build/corpus-tools/bin/python -m benchmarks.make_corpus
	build/corpus-tools/bin/python -m benchmarks.make_decoder
	build/corpus-tools/bin/python -m benchmarks.make_classical

benchmarks: $(INSTALLED) ## Measure beside the peers, and rewrite docs/benchmarks.md. Needs the corpus.
	$(BIN)/python -m pip install --quiet --requirement benchmarks/requirements.txt
	$(BIN)/python -m pip uninstall --quiet --yes openvino-telemetry
	$(PYTHON) -m venv build/iree
	build/iree/bin/pip install --quiet --requirement benchmarks/requirements-iree.txt
	$(BIN)/python -m benchmarks all --iree build/iree --write

clean: ## Remove the environment and all that was built. The store stays.
	rm -rf $(VENV) .tools build dist out .*_cache .hypothesis
