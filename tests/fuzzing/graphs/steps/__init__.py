"""Each step appends a node, or a few that are often seen together, to a `Growth`.

`STEPS` lists a step once for each share of the draws that it gets.
"""

from fuzzing.graphs.steps import arithmetic, control, movement, products, quantized, windows

_PLAIN = [*arithmetic.STEPS, *movement.STEPS, *windows.STEPS, *products.STEPS, *quantized.STEPS]
STEPS = [*_PLAIN, *control.STEPS]
