PYTHON ?= python3
BIN := .venv/bin
FROM ?= wheel
export INSTALLED ?= $(or $(TMPDIR),/tmp)/manyarms-installed-$(shell id -u)

.PHONY: setup pretrained demo test test-slow install-clean test-install test-cluster test-lowest lint docs bench

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[all,dev]'
	touch $@

# The model of the LoRA example, whose test skips without it.
pretrained: setup
	$(BIN)/hf download sentence-transformers/all-MiniLM-L6-v2 config.json model.safetensors tokenizer.json \
		tokenizer_config.json special_tokens_map.json vocab.txt

demo: setup
	$(BIN)/manyarms run experiments/bandit_auto.yaml
	$(BIN)/manyarms run experiments/bandit.yaml --set engine=rllib
	$(BIN)/manyarms run experiments/fedex_auto.yaml

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow'

test-slow: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

install-clean:
	PYTHON=$(PYTHON) tests/installed/install.sh $(FROM) "$(INSTALLED)"

test-install: setup install-clean
	$(BIN)/pytest --numprocesses 2 tests/installed/examples.py

# Needs root, sshd and rsync, and says so. docs/cluster.md describes it.
test-cluster: .venv-cluster/.installed
	.venv-cluster/bin/python -m pytest tests/cluster/faults.py tests/cluster/launch.py tests/cluster/ray_serve.py
	unshare --net --pid --fork --mount-proc --kill-child \
		sh -c 'ip link set lo up && .venv-cluster/bin/python -m pytest tests/cluster/growth.py'

# A layer over .venv, so that `make test` keeps the Ray that a plain install gives.
.venv-cluster/.installed: cluster/requirements.txt .venv/.installed
	$(BIN)/python -m venv --clear --without-pip .venv-cluster
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo .venv-cluster/lib/python*/site-packages)/base.pth"
	.venv-cluster/bin/python -m pip install --quiet --constraint constraints.txt --requirement $<
	touch $@

# The tests on the oldest version of each dependency that pyproject.toml allows.
test-lowest: .venv-lowest/.installed
	.venv-lowest/bin/pytest --numprocesses 2 --dist loadfile -m 'not slow' tests/models tests/platform tests/promises

.venv-lowest/.installed: pyproject.toml tests/installed/lowest.py
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) tests/installed/lowest.py > .venv-lowest/lowest.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/lowest.txt --editable '.[all,test]'
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

docs: setup
	$(BIN)/python -m manual.settings
	$(BIN)/python -m manual.site

bench: setup .venv/.peers .venv-flower/.installed .venv-pfl/.installed .venv-d3rlpy/.installed
	$(BIN)/python -m benchmarks.bandit_speed
	$(BIN)/python -m benchmarks.bandit_memory
	$(BIN)/python -m benchmarks.bandit_quality
	$(BIN)/python -m benchmarks.bandit_regret
	$(BIN)/python -m benchmarks.bandit_job_speed
	$(BIN)/python -m benchmarks.bandit_signals
	$(BIN)/python -m benchmarks.bandit_release
	$(BIN)/python -m benchmarks.fedex_quality
	$(BIN)/python -m benchmarks.fedex_auto digits
	$(BIN)/python -m benchmarks.fedex_speed --flower .venv-flower/bin/python --pfl .venv-pfl/bin/python
	$(BIN)/python -m benchmarks.fedex_pfl --pfl .venv-pfl/bin/python
	$(BIN)/python -m benchmarks.fedex_privacy
	$(BIN)/python -m benchmarks.fedex_scale
	$(BIN)/python -m benchmarks.fedex_head
	$(BIN)/python -m benchmarks.fedex_memory
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.live_speed
	$(BIN)/python -m benchmarks.live_clicks
	$(BIN)/python -m benchmarks.live_winner
	$(BIN)/python -m benchmarks.items
	$(BIN)/python -m benchmarks.serve_load
	$(BIN)/python -m benchmarks.evaluate_coverage
	$(BIN)/python -m benchmarks.evaluate_slots
	$(BIN)/python -m benchmarks.evaluate_scale
	$(BIN)/python -m benchmarks.evaluate_peer
	$(BIN)/python -m benchmarks.offline_quality
	$(BIN)/python -m benchmarks.offline_verdict
	$(BIN)/python -m benchmarks.offline_speed --d3rlpy .venv-d3rlpy/bin/python
	$(BIN)/python -m benchmarks.offline_load
	$(BIN)/python -m benchmarks.episodic_speed
	$(BIN)/python -m benchmarks.episodic_control
	$(BIN)/python -m benchmarks.episodic_bandit

# These peers pin other versions of Ray, Gymnasium and the like.
.venv-flower/.installed .venv-pfl/.installed .venv-d3rlpy/.installed: .venv-%/.installed: benchmarks/%-requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

.venv/.peers: benchmarks/requirements.txt .venv/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --requirement $<
	touch $@
