PYTHON ?= python3
CORES ?= all
BIN := .venv/bin

.PHONY: run test test-quick lint docs bench

run: .venv/.has-run
	$(BIN)/snakemake --cores $(CORES)

# The tests start hundreds of Pythons, which may be set to keep no bytecode.
# With three processes, two cores stay busy while one test waits for Slurm.
test: .venv/.has-test
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

test-quick: .venv/.has-test
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest --numprocesses auto --dist worksteal --ignore tests/end_to_end -m "not slow"

lint: .venv/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	DENO_NO_UPDATE_CHECK=1 $(BIN)/deno lint --quiet src
	DENO_NO_UPDATE_CHECK=1 $(BIN)/deno fmt --quiet --check --line-width 100 src/qsweep/page/page.js

# Any warning, such as a broken link, fails the build.
docs: .venv/.has-docs
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs --doctree-dir build/doctrees . build/docs
	cp build/docs/README.html build/docs/index.html
	@echo "Open build/docs/index.html"

bench: .venv/.has-bench
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/.has-%
.venv/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.$(if $(filter run,$*),,[$*])'
	touch $@
