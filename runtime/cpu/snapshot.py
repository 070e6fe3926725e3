"""A CPU program and its weights as a snapshot: the blob, the kept weights, then the objects."""

import numpy as np

from stepwell.runtime.bundles.weights_file import WeightTable
from stepwell.runtime.cpu.bundle import program_fields, program_from
from stepwell.runtime.cpu.executable import PreparedWeights
from stepwell.runtime.cpu.program import Program
from stepwell.runtime.snapshot import Snapshot


def cpu_snapshot(program: Program, weights: PreparedWeights) -> Snapshot | None:
    if weights.kept is None:  # it came from a bundle
        return None
    kept = (np.ascontiguousarray(each).reshape(-1).view(np.uint8) for each in weights.kept.values())
    code = (np.frombuffer(each, np.uint8) for each in (*program.objects, program.pool_object))
    return Snapshot(
        program_fields(program) | weights.table.fields(()), [weights.blob, *kept, *code]
    )


def read_cpu_snapshot(snapshot: Snapshot) -> tuple[Program, PreparedWeights]:
    table, parts = WeightTable.from_fields(snapshot.fields), iter(snapshot.parts)
    blob = next(parts)
    kept = {
        spec.name: next(parts).view(spec.dtype).reshape(spec.shape)
        for spec in table.specs
        if spec.name not in table.replaceable
    }
    program = program_from(snapshot.fields, [part.tobytes() for part in parts])
    return program, PreparedWeights(blob, table, kept)
