.PHONY: vm-test vm-smoke

vm-test: venv ## run the live tests, containers, the unit and the .deb on Linux 6.1, 6.12 and arm64, in QEMU (root)
	$(VENV)/bin/python -m tests.vm.suite

vm-smoke: venv ## the short pass of vm-test: every signal under the unit, with Docker, on Linux 6.1 (root)
	$(VENV)/bin/python -m tests.vm.suite smoke
