"""A pipeline script with an instrument, which reports how each graph pass changes the IR's size.

stepwell run MODEL --pipeline examples/count_ops.py
"""

import sys

import stepwell
from stepwell.dialects.builtin import nested_operations


class CountGenerics(stepwell.Instrument):
    def before(self, step: stepwell.Step) -> None:
        self.before_pass = self.count(step)

    def after(self, step: stepwell.Step) -> None:
        if step.kernel is None:
            print(
                f"{step.name}: {self.before_pass} -> {self.count(step)} generics", file=sys.stderr
            )

    def count(self, step: stepwell.Step) -> int:
        return sum(op.name == "linalg.generic" for op in nested_operations(step.module.operation))


instruments = [CountGenerics()]
