"""A GPU for machines that have none: a fake driver that runs the `scheduled` stage in NumPy.

It holds our own reading of NVIDIA's manuals, and it cannot see faults in the lowering to PTX.
"""


class SimulationError(Exception):
    """A kernel, or a call to the driver, did what real hardware would not forgive."""


def require(condition, fault):
    if not condition:
        raise SimulationError(fault)
