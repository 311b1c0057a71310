# Each target sets up the Python packages that it needs, inside the checkout.
PYTHON ?= python3

.PHONY: demo dev quick test test-all soak fuzz bench clean

demo: .venv/bin/besgate
	.venv/bin/besgate run examples/hello.jsdl

dev: .venv/bin/pip
	.venv/bin/pip install --quiet "pip>=25.1"
	.venv/bin/pip install --quiet --group lint --group test pre-commit \
		--editable ".[postgresql]" $(addprefix --editable=,$(wildcard plugins/*))
	.venv/bin/pre-commit install

quick: .venv/bin/tox
	.venv/bin/tox run -e quick

test: .venv/bin/tox
	.venv/bin/tox run-parallel --parallel 4 --parallel-no-spinner $(TOX_ARGS)

test-all: .venv/bin/tox
	ALL_FAULTS=1 RESTORE_DRILL=1 $(MAKE) test
	$(MAKE) test TOX_ARGS="-e slurm-newest,condor-newest,slow"

soak: .venv/bin/tox
	.venv/bin/tox run -e soak -- $(SOAK_ARGS)

fuzz: .venv/bin/tox
	.venv/bin/tox run -e fuzz -- $(FUZZ_ARGS)

bench: .venv/bin/tox
	.venv/bin/tox run -e bench -- $(PARTS)

clean:
	rm -rf .venv .tox

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/bin/besgate: pyproject.toml plugins/slurm/pyproject.toml | .venv/bin/pip
	.venv/bin/pip install --quiet --editable . --editable plugins/slurm
	touch $@

.venv/bin/tox: | .venv/bin/pip
	.venv/bin/pip install --quiet tox tox-uv
