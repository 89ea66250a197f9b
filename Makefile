PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/.with-base
	$(BIN)/distad demo

test: .venv/.with-test
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.with-bench
	$(BIN)/python -m benchmarks $(ONLY)

# uv resolves the dependencies. pip backtracks without end whenever boto3, which moto needs, is
# newer than the versions that s3fs accepts.
$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q uv

.venv/.with-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install -q --system-certs --python $(BIN)/python -e '.$(if $(filter base,$*),,[$*])'
	touch $@
