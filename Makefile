PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEERS := .venv-peers
WORKERS ?= --numprocesses=2 --dist=loadfile
INSTALL := -m pip install --quiet --constraint requirements.lock

.PHONY: demo test test-torches lint bench bench-gpu bench-gpu-tests bench-gpu-speeds kernels lock

# make demo ARGS="data.train=my_text.txt out=runs/mine"
demo: $(VENV)/.installed
	$(BIN)/ftrain run specs/tiny.toml $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest $(WORKERS) $(ARGS)

# The tests on each supported torch, in environments of their own. PyPI's Linux builds take 6 GB each.
# Those before 2.15 have no build for Python 3.15.
TORCHES ?= 2.11 2.13 newest
OLDER_PYTHON ?= python3.12
test-torches: $(addprefix test-torch-,$(TORCHES))

test-torch-%: .venv-torch-%/.installed
	.venv-torch-$*/bin/pytest $(WORKERS) $(ARGS)

.PRECIOUS: .venv-torch-%/.installed
.venv-torch-%/.installed: pyproject.toml requirements.lock
	$(if $(filter newest,$*),$(PYTHON),$(OLDER_PYTHON)) -m venv $(@D)
	grep -vE '^(torch|triton|setuptools)==' requirements.lock > $(@D)/others.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/others.txt --upgrade \
		'$(if $(filter newest,$*),torch,torch==$*.*)' --editable '.[dev]'
	touch $@

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed $(PEERS)/.installed
	$(BIN)/python -m benchmarks.compare --peers-python $(PEERS)/bin/python $(ARGS)

# These install nothing: PYTHON must already have ftrain's dependencies, pytest, transformers, peft and liger-kernel.
bench-gpu: bench-gpu-tests bench-gpu-speeds

bench-gpu-tests:
	$(PYTHON) -m benchmarks.gpu tests $(ARGS)

bench-gpu-speeds:
	$(PYTHON) -m benchmarks.gpu speeds $(ARGS)

# Needs no GPU, but torch's CUDA build.
kernels: .venv-torch-2.11/.installed
	.venv-torch-2.11/bin/python -m benchmarks.kernels $(ARGS)

# Pins what is installed. A local version label such as +cpu would tie the lock to one kind of machine, and torch
# pins CUDA's libraries itself.
lock: $(VENV)/.installed-dev
	$(BIN)/python -m pip freeze --exclude-editable --all | grep -vE '^(pip=|cuda-|nvidia-(cu|n))' | sed 's/+.*//' > requirements.lock

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml requirements.lock | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python $(INSTALL) --editable '.[dev]'
	touch $@

# The peers' torch has no build for Python 3.15.
$(PEERS)/.installed: benchmarks/peers.txt
	$(OLDER_PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --requirement $<
	touch $@
