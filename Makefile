# Each target installs what it needs, on Debian 12+ or Ubuntu 24.04+. `make help` lists them.
PYTHON ?= /usr/bin/python3
VENV := .venv
RUN_VENV := .venv-run
# Names of benchmarks in tests/bench/; all of them if empty.
BENCH ?=
# The report's page is tested in a browser. Ubuntu packages Chromium only as a snap, so Playwright fetches one.
BROWSER_PACKAGE := $(shell . /etc/os-release; test "$$ID" = ubuntu || echo chromium)
QUICK_TESTS := ALLOCSCOPE_REQUIRE_LIVE=1 $(VENV)/bin/pytest -q -m 'not slow' --durations=10

.DEFAULT_GOAL := help
.PHONY: help run test test-without-probes test-all lint venv system-packages demo pictures bench soak wheel lock clean

help: ## list the targets
	@grep -h '^[a-z-]*:.*## ' $(MAKEFILE_LIST) | sed 's/:.*## /\t/' | expand -t 14

# Installs those of the given Debian packages that are missing.
define apt-install
	@missing=$$(for package in $(1); do \
		dpkg-query -W -f '$${db:Status-Status}' $$package 2>/dev/null | grep -qx installed || echo $$package; done); \
	if [ -n "$$missing" ]; then \
		apt-get update -qq; \
		DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y -qq --no-install-recommends $$missing; \
	fi
endef

$(RUN_VENV)/installed: pyproject.toml $(wildcard bpf/*) $(shell find agent -name '*.py')
	$(call apt-install,python3-venv libbpf1 clang)
	test -x $(RUN_VENV)/bin/pip || $(PYTHON) -m venv $(RUN_VENV)
	$(RUN_VENV)/bin/pip install -q .
	touch $@

run: $(RUN_VENV)/installed ## start the agent (root); pass flags as ARGS="..."
	exec $(RUN_VENV)/bin/allocscope run $(ARGS)

system-packages:
	$(call apt-install,python3-venv libbpf1 clang git $(BROWSER_PACKAGE) $(shell sed 's/#.*//' tests/apt-packages.txt))

$(VENV)/installed: pyproject.toml requirements-dev.txt | system-packages
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -r requirements-dev.txt
	$(VENV)/bin/pip install -q --no-deps -e .
	$(if $(BROWSER_PACKAGE),,$(VENV)/bin/playwright install --with-deps chromium)
	touch $@

$(VENV)/probes: $(wildcard bpf/*) hatch_build.py $(VENV)/installed
	$(VENV)/bin/python hatch_build.py
	touch $@

venv: $(VENV)/probes ## make the development environment in .venv, and compile the probes into it

lint: venv ## ruff, mypy, the direction of imports, and clang with warnings as errors
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache --no-logo

test: lint ## lint, test against real Nomad, Consul and Prometheus, and boot Linux 6.1 (root)
	$(MAKE) --no-print-directory --jobs=2 --output-sync=target vm-smoke test-without-probes
	$(QUICK_TESTS) tests/live

# The guest takes one core, and these the other. The live tests judge CPU use, so they run alone.
test-without-probes: venv
	$(QUICK_TESTS) --ignore=tests/live

test-all: lint ## the same tests and the slow ones, without the guest (root)
	ALLOCSCOPE_REQUIRE_LIVE=1 $(VENV)/bin/pytest -q

demo: venv ## run real troubles on a real Nomad, and show who causes each (root)
	$(VENV)/bin/python -m tests.lab.demo $(ARGS)

pictures: venv ## draw the manual's pictures of the dashboards anew, from the demo (root)
	$(VENV)/bin/python -m tests.lab.pictures

bench: venv ## measure the cost beside the peers (root); BENCH="scrape hooks" picks some
	$(VENV)/bin/python -m tests.bench $(BENCH)

soak: venv ## run 3,000 short allocations for half an hour, and see that totals stay exact and nothing grows (root)
	$(VENV)/bin/python -m tests.soak $(ARGS)

wheel: venv ## build the wheel, with the probes in it, into dist/
	$(VENV)/bin/python -m build --wheel

lock: venv ## lock the development dependencies anew
	$(VENV)/bin/pip install -q uv
	$(VENV)/bin/uv pip compile -q --python-version 3.11 --universal --no-header --no-annotate \
		--extra report --group dev pyproject.toml -o requirements-dev.txt

clean: ## remove what was built in the checkout
	rm -rf $(VENV) $(RUN_VENV) build dist agent/allocscope/kernel/objects

include packaging/packaging.mk tests/vm/vm.mk
