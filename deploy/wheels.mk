# Wheels for every platform, cross-compiled on Linux, and tests of them under emulation.
WHEEL_TOOLS := build/wheel-tools
zig_manylinux_2_28_x86_64 := x86_64-linux-gnu.2.28
zig_manylinux_2_28_aarch64 := aarch64-linux-gnu.2.28
zig_macosx_14_0_arm64 := aarch64-macos.14.0
zig_win_amd64 := x86_64-windows-gnu
PLATFORMS := $(patsubst zig_%,%,$(filter zig_%,$(.VARIABLES)))

ARM_TAGS := $(patsubst %,manylinux_2_%_aarch64,28 17 27 31 34) manylinux2014_aarch64

.PHONY: wheel wheels test-platforms build/python-arm build/python-windows

$(WHEEL_TOOLS)/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet auditwheel scikit-build-core wheel ziglang==0.17.1
	touch $@

wheel: wheel-manylinux_2_28_$(shell uname -m)

wheels: $(PLATFORMS:%=wheel-%)

wheel-%: $(WHEEL_TOOLS)/.installed
	rm -rf build/wheel-$*
	PATH="$(abspath $(WHEEL_TOOLS))/bin:$$PATH" ZIG_TARGET=$(zig_$*) pip wheel . --quiet --no-deps \
		--wheel-dir build/wheel-$* --config-settings cmake.toolchain-file=$(abspath deploy/zig.cmake) \
		--no-build-isolation
	$(WHEEL_TOOLS)/bin/wheel tags --remove --platform-tag $* build/wheel-$*/*.whl
	$(if $(filter manylinux%,$*),$(WHEEL_TOOLS)/bin/auditwheel show build/wheel-$*/*.whl \
		| grep -E '"manylinux_2_([0-9]|1[0-9]|2[0-8])_')
	mkdir -p dist && mv build/wheel-$*/*.whl dist

# $(1) is conda's name for the platform, $(2) the wheels' tags, and $(3) the folder of packages.
define foreign_python
	test -d $@/conda-meta || CONDA_OVERRIDE_GLIBC=2.36 micromamba create --yes --quiet \
		--prefix $(abspath $@) --platform $(1) --channel conda-forge python=3.12
	rm -rf $@/$(3)/specc*
	$(BIN)/pip install --quiet --upgrade --no-compile --target $@/$(3) --only-binary :all: \
		--python-version 3.12 $(2:%=--platform %) "$$(echo dist/*-$(firstword $(2)).whl)[serve]" $(4)
endef

build/python-arm: wheel-manylinux_2_28_aarch64 | $(INSTALLED)
	$(call foreign_python,linux-aarch64,$(ARM_TAGS),lib/python3.12/site-packages)

# pip reads a package's conditions for this machine, so Windows' own needs must be named.
build/python-windows: wheel-win_amd64 | $(INSTALLED)
	$(call foreign_python,win-64,win_amd64,Lib/site-packages,colorama)

test-platforms: build/python-arm build/python-windows | $(LINKS)
	for system in darwin win32; do $(BIN)/mypy --platform $$system -m specc.runtime.system || exit; done
	$(BIN)/pytest tests/platforms/emulated.py
