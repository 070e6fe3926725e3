import ctypes
import math
import platform
import subprocess
import sys

import pytest

import stepwell
from stepwell.runtime.cpu.linker import LinkedCode
from stepwell.runtime.cpu.orc import OrcImage
from stepwell.runtime.llvm import processor
from stepwell.runtime.llvm.codegen import Effort, machine_code
from support.models import graph

CALLER = """
@calls = internal global double 0.0
@choices = internal constant [2 x ptr] [ptr @sin, ptr @twice]
declare double @sin(double)
declare double @cos(double)
declare double @twice(double)
declare double @through(ptr, double)
define double @entry(i64 %choice, double %x) {
  %slot = getelementptr ptr, ptr @choices, i64 %choice
  %chosen = load ptr, ptr %slot
  %a = call double %chosen(double %x)
  %b = call double @through(ptr @cos, double %a)
  %c = call double @sin(double %b)
  %earlier = load double, ptr @calls
  %now = fadd double %earlier, 10.0
  store double %now, ptr @calls
  %result = fadd double %c, %now
  ret double %result
}"""
CALLED = """
define double @twice(double %x) {
  %y = fmul double %x, 2.0
  ret double %y
}
define double @through(ptr %function, double %x) {
  %y = call double %function(double %x)
  ret double %y
}"""


def compiled(*sources):
    return [machine_code(each, *processor.host(), Effort.NONE) for each in sources]


@pytest.mark.parametrize("linker", [LinkedCode, OrcImage])
def test_calls_addresses_tables_and_variables_are_linked(linker):
    code = linker(compiled(CALLER, CALLED))
    prototype = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64, ctypes.c_double)
    entry = prototype(code.address("entry"))
    assert entry(0, 0.3) == math.sin(math.cos(math.sin(0.3))) + 10
    assert entry(1, 0.3) == math.sin(math.cos(0.6)) + 20


def test_a_symbol_that_nothing_defines_is_an_error():
    with pytest.raises(stepwell.StepwellError):
        LinkedCode(compiled(CALLER)).address("entry")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Linux's flags are read on x86 only")
def test_linux_and_llvm_name_the_same_features():
    listed, own = processor._listed_features(), processor.host_features()
    assert own & {*processor.CPUID_BITS[1, 0, 2], "bmi", "avx2", "lzcnt"} <= listed <= own


@pytest.mark.skipif(platform.machine() != "x86_64", reason="ORC links for other CPUs")
def test_a_bundle_runs_without_libllvm(tmp_path):
    stepwell.compile(graph("float[3] x", "y = Sin (x)").model, "cpu:x86-64-v2").save(tmp_path / "b")
    script = """import sys, numpy, stepwell
y = stepwell.load(sys.argv[1]).run({"x": numpy.ones(3, "f4")})["y"]
print(f"{y[0]:.4f}", "libLLVM" in open("/proc/self/maps").read())"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "b"], text=True)
    assert printed == "0.8415 False\n"
