PREFIX ?= /usr/local
PACKAGE_RELEASE ?= 1
PACKAGE_DIR ?= dist
# Not the development environment: `make install` must not bring the tests' programs onto a host.
PACKAGE_VENV := build/package-venv
INSTALL_SCRIPT = DESTDIR='$(DESTDIR)' PREFIX='$(PREFIX)' packaging/install.sh

.PHONY: package install uninstall package-tools

package-tools:
	$(call apt-install,python3-venv libbpf1 clang binutils)
	@test -x $(PACKAGE_VENV)/bin/pip || $(PYTHON) -m venv $(PACKAGE_VENV)
	@$(PACKAGE_VENV)/bin/pip install -q -c requirements-dev.txt build py-rattler

package: package-tools ## build a .deb, an .rpm and an archive, each with its own Python and libbpf
	$(call apt-install,rpm)
	$(PACKAGE_VENV)/bin/python packaging/package.py --release '$(PACKAGE_RELEASE)' '$(PACKAGE_DIR)'

install: package-tools ## install under /usr/local and start the service (root)
	@tree=$$(mktemp -d) && trap 'rm -rf "$$tree"' EXIT && \
	$(PACKAGE_VENV)/bin/python packaging/package.py --tree '$(PREFIX)' "$$tree" && $(INSTALL_SCRIPT) "$$tree"

uninstall: ## stop the service and remove what `make install` installed (root)
	@$(INSTALL_SCRIPT)
