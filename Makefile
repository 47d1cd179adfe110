PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-all lint backbone reference

demo: backbone
	$(BIN)/scopenode demo

test: backbone lint
	$(PYTEST) -m "not slow"

test-all: backbone lint
	STATE_MACHINE_RUNS=300 $(PYTEST)

lint: .venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

backbone: .venv
	$(BIN)/scopenode models install

# Trains the reference bundles again. COLON and CERVIX name the manifests of the public images.
reference: backbone
	$(BIN)/scopenode train uc --data $(COLON) --decline $(CERVIX) \
		--about training/uc/reference.toml --out dist/uc
	$(BIN)/scopenode train colposcopy --data $(CERVIX) --decline $(COLON) \
		--about training/colposcopy/reference.toml --out dist/colposcopy
	for name in uc colposcopy; do cp dist/$$name/card.json dist/$$name/*.safetensors models/$$name/reference; done

# The marker is written last, so an interrupted set-up is repeated.
.venv: .venv/installed ;
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
