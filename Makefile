PYTHON ?= python3
PIP = .venv/bin/python -m pip install --quiet --constraint constraints.txt
TORCH = $$(grep '^torch==' constraints.txt)
PYTEST = .venv/bin/python -m pytest --numprocesses 2 --dist worksteal
CUDA_TESTS = $$(grep -rl --include='test_*.py' '^@pytest.mark.cuda' tests)

.PHONY: train test test-fast test-exhaustive test-mjlab lint bench gpu

train: .venv/base.stamp
	.venv/bin/python ppo.py

test: .venv/dev.stamp
	$(PYTEST)

test-fast: .venv/dev.stamp
	$(PYTEST) -m "not slow and not exhaustive" --sample

test-exhaustive: .venv/dev.stamp
	$(PYTEST) -m exhaustive

test-mjlab: .venv-mjlab/stamp
	.venv-mjlab/bin/python -m pytest tests/envs/test_mjlab.py

lint: .venv/dev.stamp
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/python tools/sync.py --check

# rl_games asks for an old psutil, which it does not need.
bench: .venv/bench.stamp
	$(PIP) --no-deps rl-games
	.venv/bin/python benchmarks/speed.py
	.venv/bin/python benchmarks/solve.py

# The second line keeps a machine without a GPU from skipping the tests and timing its CPU instead.
# Only the files with such tests are collected, as the others need packages that take minutes to install.
gpu: .venv/test.stamp
	$(PIP) --editable '.[atari,multiagent]' sb3-contrib
	.venv/bin/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('Error: torch finds no GPU')"
	timeout 270 .venv/bin/python -m pytest -m cuda --numprocesses auto --maxprocesses 8 --dist worksteal -v $(CUDA_TESTS); \
	tests=$$?; timeout 180 .venv/bin/python benchmarks/speed.py gpu --seconds 10 && exit $$tests

.venv/base.stamp: pyproject.toml constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	$(PIP) $(TORCH)
	$(PIP) --editable .
	touch $@

.venv/dev.stamp .venv/bench.stamp .venv/test.stamp: .venv/%.stamp: .venv/base.stamp
	$(PIP) --editable '.[$*]'
	touch $@

# mjlab pins its own MuJoCo, so it gets an environment of its own.
.venv-mjlab/stamp: pyproject.toml constraints.txt
	test -x .venv-mjlab/bin/python || $(PYTHON) -m venv .venv-mjlab
	.venv-mjlab/bin/python -m pip install --quiet $(TORCH)
	.venv-mjlab/bin/python -m pip install --quiet $(TORCH) mjlab==1.6.1 --editable . pytest hypothesis
	touch $@
