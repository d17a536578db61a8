# Every target does its own set-up, in .venv. docs/development.md describes them.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal
C_FILES := $(wildcard runtime/*.[ch] runtime/*/*.[ch])

# Each of these empty files records when a step of the set-up was last done. start.py does the first
# three, so that they need no `make`.
BASE := $(VENV)/base.done
TOOLS := $(VENV)/tools.done
BUILT := $(VENV)/built.done
BENCH := $(VENV)/bench.done
DOCS := $(VENV)/docs.done
JUPYTER := $(VENV)/jupyter.done

NOTEBOOKS := $(patsubst %.py,%.ipynb,$(sort $(wildcard tutorials/[0-9]*.py)))

.PHONY: test-core test-operators test-sanitized notebooks handout site catalogue walk
.PHONY: help setup demo test test-slow lint lint-python lint-types lint-c bench pictures clean
.NOTPARALLEL:

help:
	@echo "make setup      create .venv, install everything and build the C runtime"
	@echo "make demo       compile a transformer block and a branch, and show every stage"
	@echo "make notebooks  open the tutorials in JupyterLab"
	@echo "make handout    write build/course.zip, the course without solutions, for students"
	@echo "make site       run the tutorials, and build them and the manual into build/site"
	@echo "make catalogue  write docs/graph_breaks.md from the code"
	@echo "make walk       write docs/walk.md from a run"
	@echo "make test       run the quick tests (ARGS='tests/views -x' goes to pytest)"
	@echo "make test-slow  run the tests that are marked slow"
	@echo "make test-core  run the core's tests in a copy without the plug-ins"
	@echo "make test-operators  compare all of PyTorch's op_db and module_db with eager"
	@echo "make test-sanitized  run the quick tests under AddressSanitizer and UBSan"
	@echo "make lint       run ruff, mypy, and the C compiler with warnings as errors"
	@echo "make bench      run the benchmarks against eager and torch.compile"
	@echo "make pictures   redraw the pictures in docs/images"
	@echo "make clean      remove what was built, but not .venv"

setup: $(BUILT) $(TOOLS)

demo: $(BUILT)
	$(BIN)/python examples/demo.py

test: setup
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: setup $(DOCS)
	$(PYTEST) -m slow $(ARGS)

test-core: setup
	$(BIN)/python tests/core_alone.py --numprocesses=auto --maxprocesses=4 --dist=worksteal $(ARGS)

# The browser and pip, which some tests start, cannot run under a preloaded sanitizer.
test-sanitized: setup
	tests/sanitize $(BIN)/python -m "not slow" --ignore=tests/project --ignore=tests/views/test_report.py $(ARGS)

test-operators: setup
	PYTHONPATH=tests $(BIN)/python -m operators.sweep $(ARGS)

notebooks: setup $(JUPYTER) $(NOTEBOOKS)
	$(BIN)/jupyter lab --ServerApp.root_dir=. $(ARGS) $(firstword $(NOTEBOOKS))

# A notebook is the reader's own copy, so one that exists is never made again.
tutorials/%.ipynb: | $(DOCS)
	$(BIN)/jupytext --quiet --to ipynb --set-kernel python3 --output $@ tutorials/$*.py

handout: $(DOCS)
	rm -f build/course.zip
	$(BIN)/python tutorials/handout.py build/course.zip $(ARGS)

# A chapter is not run again if `make test-slow`, or this target, has run it on the same sources.
site: setup $(DOCS)
	$(BIN)/python -m sphinx --fresh-env --fail-on-warning --conf-dir docs/site \
	    --doctree-dir build/doctrees . build/site
	@echo "Open build/site/index.html"

catalogue: $(BUILT)
	$(BIN)/python docs/site/catalogue.py

walk: $(BUILT)
	$(BIN)/python docs/site/walk.py

lint: lint-python lint-types lint-c

lint-python: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy finds a module by its path, so codegen/ has to appear under a folder named minidynamo.
lint-types: $(TOOLS)
	mkdir -p build/mypy/minidynamo
	ln -sfn ../../../codegen build/mypy/minidynamo/codegen
	MYPYPATH=build/mypy $(BIN)/mypy -p minidynamo -p minidynamo.codegen

lint-c: $(BASE)
	mkdir -p build/lint
	set -e; include=$$($(BIN)/python -c "import sysconfig; print(sysconfig.get_path('include'))"); \
	numpy=$$($(BIN)/python -c "import numpy; print(numpy.get_include())"); \
	for file in $(filter %.c,$(C_FILES)); do \
	    $(CC) -O2 -Wall -Wextra -Werror -isystem "$$include" -isystem "$$numpy" \
	        -c $$file -o build/lint/object.o; \
	done

bench: setup $(BENCH)
	$(BIN)/python benchmarks/run.py $(ARGS)

pictures: $(BUILT)
	$(BIN)/python docs/images/example.py

clean:
	rm -rf build dist out wheelhouse *.egg-info minidynamo/*.so $(BUILT)

$(BASE): requirements/base.txt
	$(PYTHON) start.py base

$(TOOLS): requirements/test.txt requirements/triton.txt $(BASE)
	$(PYTHON) start.py tools

$(DOCS): requirements/docs.txt $(BASE)
	$(INSTALL) -r requirements/docs.txt
	touch $@

$(JUPYTER): requirements/notebooks.txt $(DOCS)
	$(INSTALL) -r requirements/notebooks.txt
	touch $@

$(BENCH): requirements/bench.txt $(TOOLS)
	$(INSTALL) -r requirements/bench.txt
	touch $@

# The folder itself is listed so that removing a file from it also counts as a change.
$(BUILT): runtime $(C_FILES) setup.py pyproject.toml $(BASE)
	$(PYTHON) start.py built
