"""Turn launches on CPU tensors into compilations for a named GPU, and read what the compiler made."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from fastenc.kernels.runtime import Target, stand_in

TARGETS = {
    "sm_80": Target(80, 108, 163 * 1024),
    "sm_89": Target(89, 128, 99 * 1024),
    "sm_90": Target(90, 132, 227 * 1024),
}


class Compiled(NamedTuple):
    name: str
    shared: int
    registers: int
    stack: int  # Spills land here.
    dots: int
    instructions: frozenset


@cache
def _inspect(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    registers, stack = (int(re.search(rf"{field}:(\d+)", usage)[1]) for field in ("REG", "STACK"))
    found = {name for name in ("wgmma", "mma.sync", "cp.async") if name in kernel.asm["ptx"]}
    if re.search(r"= tt\.dot .*-> tensor<[^>]*#blocked", kernel.asm["ttgir"]):
        found.add("scalar dot")
    dots = kernel.asm["ttir"].count("tt.dot ")
    return Compiled(kernel.name, kernel.metadata.shared, registers, stack, dots, frozenset(found))


@contextmanager
def compiling(target):
    """Yield a dict that maps each distinct compiled kernel to its report. Nothing runs."""
    compiled = {}
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", target.arch, 32),
        get_current_device=lambda: f"sm_{target.arch}",  # Triton keeps one cache per device.
        get_current_stream=lambda device: 0,
    )

    def compile_only(kernel, grid, args, options):
        binary = kernel.run(*args, grid=grid, warmup=True, **options)
        compiled[binary] = _inspect(binary)

    with patch.object(triton.runtime.driver, "_active", driver), stand_in(target, compile_only):
        yield compiled
