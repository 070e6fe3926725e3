"""Each step appends a node, or a few that are often seen together, to a `Growth`.

`STEPS` lists a step once for each share of the draws that it gets.
"""

from fuzzing.graphs.steps import (
    arithmetic,
    assorted,
    constants,
    control,
    movement,
    products,
    quantized,
    windows,
)

_FAMILIES = arithmetic, movement, windows, products, quantized, constants, assorted, control
STEPS = [step for family in _FAMILIES for step in family.STEPS]
