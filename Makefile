PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run demo test lint speed clean

run: $(VENV)/.has-cluster
	$(BIN)/calibrant serve $(ARGS)

demo: $(VENV)/.has-cluster
	$(BIN)/calibrant demo $(ARGS)

# Kernels are compiled once here, rather than by every test process at once.
test: $(VENV)/.has-test
	$(BIN)/python -c "from calibrant.engine.warmup import warm_up; warm_up()"
	$(BIN)/pytest --numprocesses auto --dist loadfile $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

speed: $(VENV)/.has-bench
	$(BIN)/python -m loadtest.speed $(ARGS)

clean:
	rm -rf $(VENV) .tools

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
