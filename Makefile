PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-lowest lint bench

demo: .venv/has-core
	$(BIN)/coordinator demo

# The tests start many interpreters, and without bytecode each would compile the packages again.
test: .venv/has-test .venv/has-test-mcp
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n auto --dist worksteal

test-lowest: .venv-lowest/has-test
	PYTHONDONTWRITEBYTECODE= .venv-lowest/bin/pytest -q -n auto --dist worksteal
	PYTHONPATH=$(CURDIR)/.venv-lowest/no-frameworks .venv-lowest/bin/pytest -q -n auto \
		tests/coordinator/http tests/sim/test_asyncio_handlers.py

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv-bench/has-bench
	.venv-bench/bin/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[$*]'
	touch $@

# What a user installs is at its lower bound. The test tools are the newest that allow that.
# The frameworks hold starlette and anyio above our own bounds, so those get a second, smaller run.
.venv-lowest/has-test: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/pip install -q uv
	.venv-lowest/bin/uv pip compile -q -p .venv-lowest --resolution lowest-direct \
		--extra http --extra postgres --extra sim --extra tracing \
		--extra langgraph --extra openai-agents --extra pydantic-ai pyproject.toml -o .venv-lowest/bounds.txt
	.venv-lowest/bin/uv pip install -q -p .venv-lowest -c .venv-lowest/bounds.txt -e '.[test]'
	.venv-lowest/bin/uv pip install -q -p .venv-lowest --resolution lowest-direct \
		--extra http --extra sim -r pyproject.toml --target .venv-lowest/no-frameworks
	rm .venv-lowest/no-frameworks/typing_extensions.py  # FastAPI's pydantic needs a newer one.
	touch $@

# The peers and all that they depend on stay out of the environment that the tests run in.
.venv-bench/has-bench: pyproject.toml
	$(PYTHON) -m venv --clear .venv-bench
	.venv-bench/bin/pip install -q -e '.[bench]'
	touch $@
