PREFIX ?= /usr/local
PACKAGE_RELEASE ?= 1
PACKAGE_DIR ?= dist
INSTALL_SCRIPT = DESTDIR='$(DESTDIR)' PREFIX='$(PREFIX)' packaging/install.sh

.PHONY: package install uninstall

package: venv ## Build the .deb, the .rpm and an archive, each with its own Python and libbpf
	@command -v rpmbuild >/dev/null || apt-get install --yes --no-install-recommends rpm
	$(VENV)/bin/python packaging/package.py --release '$(PACKAGE_RELEASE)' '$(PACKAGE_DIR)'

install: venv ## Install under /usr/local and start the service
	@tree=$$(mktemp -d) && trap 'rm -rf "$$tree"' EXIT && \
	$(VENV)/bin/python packaging/package.py --tree '$(PREFIX)' "$$tree" && $(INSTALL_SCRIPT) "$$tree"

uninstall: ## Stop the service and remove what `make install` installed
	@$(INSTALL_SCRIPT)
