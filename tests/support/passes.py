"""Runs passes on a model, and gives the IR that they make and the values that it computes."""

import re
from dataclasses import dataclass, replace
from unittest import mock

from mlir import ir

from stepwell.dialects.builtin import new_context
from stepwell.dialects.ir import func
from stepwell.passes.base import Pass, run_passes
from stepwell.pipelines.backends.cpu import targets
from stepwell.pipelines.backends.cpu.levels import cpu_pipeline
from stepwell.pipelines.backends.cpu.targets import machine_for
from stepwell.pipelines.driver.compilation import Compilation, import_for
from support.reference import assert_agree, expected_outputs

PLAIN = cpu_pipeline(0)
STANDARD = cpu_pipeline(3)
# Tests of IR name one target, so that what they expect does not depend on the host.
FIXED_TARGET = "cpu:x86-64-v3"


@dataclass
class Text:
    """Printed IR."""

    text: str

    def function(self, name):
        pattern = rf"^  (?:func|llvm)\.func (?:\w+ )?@{name}[^\n]*\{{\n.*?^  \}}"
        return Text("\n".join(re.findall(pattern, self.text, re.DOTALL | re.MULTILINE)))

    def count(self, fragment):
        return self.text.count(fragment)

    def __contains__(self, fragment):
        return fragment in self.text

    @property
    def calls(self):
        """The kind of each kernel that is called, in order."""
        return re.findall(r"call @([a-z]+)_", self.text)


def ir_after(case, *passes, target=FIXED_TARGET, threads=1):
    with new_context():
        module, _ = import_for(machine_for(target, threads), case.model)
        run_passes(passes, module)
        return Text(module.operation.get_asm(use_local_scope=True))


def outputs_after(case, *passes, rest=PLAIN, threads=1):
    """The IR goes through text and back, so no state can reach `rest` any other way."""
    with new_context():
        module, weights = import_for(machine_for("cpu", threads), case.model)
        run_passes(passes, module)
        return (
            Compilation(ir.Module.parse(str(module)), rest, lambda: weights).build().run(case.feeds)
        )


def checked_ir(case, *passes, rest=PLAIN, **options):
    """The IR after `passes`, once it has been seen to compute the reference's values."""
    assert_agree(outputs_after(case, *passes, rest=rest), expected_outputs(case))
    return ir_after(case, *passes, **options)


def checked_kernels(case, last, **options):
    """Like `checked_ir`, for the standard pipeline as far as the pass named `last`."""
    whole = [*STANDARD.optimize, *STANDARD.outline, *STANDARD.plan]
    each = [*STANDARD.schedule, *STANDARD.lower]
    done = [step.label for step in whole + each].index(last) + 1
    scheduling = each[: max(0, done - len(whole))][: len(STANDARD.schedule)]
    rest = replace(
        STANDARD, optimize=(), outline=(), plan=(), schedule=STANDARD.schedule[len(scheduling) :]
    )
    assert_agree(outputs_after(case, *whole, *scheduling, rest=rest), expected_outputs(case))
    alone = [_KernelsAlone()] if done > len(whole) else []
    return ir_after(case, *whole, *alone, *each[: done - len(whole)], **options)


@dataclass(frozen=True)
class _KernelsAlone(Pass):
    """The passes after planning see a kernel without its caller."""

    name = "kernels-alone"

    def apply(self, module):
        for function in func.entry_points(module):
            function.op.erase()


def with_wide_vectors():
    """This CPU, scheduled as if it had AVX-512's registers. LLVM splits the vectors."""

    def widened(target, threads):
        return replace(machine_for(target, threads), vector_bytes=64, vector_registers=32)

    return mock.patch.object(targets, "machine_for", widened)
