PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark environment dev-environment

demo: environment
	$(BIN)/dicom-ai-scp demo

test: dev-environment
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(TESTS)

lint: dev-environment
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: dev-environment
	$(BIN)/python -m benchmarks

environment:
	@$(PYTHON) tools/create_environment.py

dev-environment:
	@$(PYTHON) tools/create_environment.py dev
