"""Every instruction set gives the bits of AVX2, which the other tests hold against NumPy."""

import subprocess
from collections import defaultdict

import pytest

from support.kernels.native import X86_SETS, build_arm


def digests(*command):
    by_set = defaultdict(dict)
    for line in subprocess.check_output(command, text=True).splitlines():
        instruction_set, case, digest = line.split()
        by_set[instruction_set][case] = digest
    return by_set


@pytest.fixture(scope="module")
def x86(emulated_x86):
    return digests(emulated_x86() / "digests")


@pytest.fixture(scope="module")
def arm_program(tmp_path_factory):
    return build_arm(tmp_path_factory.mktemp("arm")) / "digests"


def test_the_x86_sets_agree(x86):
    assert len(set(x86["avx2"].values())) == len(x86["avx2"]) > 80
    for name in X86_SETS:
        assert x86[name] == x86["avx2"], name


@pytest.mark.parametrize(
    ("processor", "sets"),
    [
        ("cortex-a72", ["portable"]),
        ("cortex-a76", ["neon-dot", "portable"]),
        ("max", ["neon-i8mm", "neon-dot", "portable"]),
    ],
)
def test_an_arm_processor_finds_its_sets_and_they_agree_with_x86(x86, arm_program, processor, sets):
    arm = digests("qemu-aarch64", "-cpu", processor, arm_program)
    assert list(arm) == sets
    for name in sets:
        assert arm[name] == x86["avx2"], name
