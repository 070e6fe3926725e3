"""Gives a bundle the weights of another model with the same graph. Its code stays as it is."""

from pathlib import Path

from stepwell.dialects.builtin import new_context
from stepwell.dialects.onnx.importer import import_model
from stepwell.dialects.onnx.loading import Source, load_model
from stepwell.pipelines.levels import cpu_pipeline
from stepwell.pipelines.preparing import prepare_here
from stepwell.pipelines.provenance import first_difference, imported_digest, outline
from stepwell.pipelines.reopening import planned_module
from stepwell.runtime.bundle import (
    Bundle,
    manifest_from,
    read_bundle,
    require_replaceable,
    write_bundle,
)
from stepwell.runtime.cpu.bundle import prepared_form, read_cpu_program
from stepwell.runtime.cpu.executable import Executable, PreparedWeights
from stepwell.runtime.cuda.bundle import raw_form
from stepwell.runtime.errors import UsageError
from stepwell.runtime.program import Weights
from stepwell.runtime.weights_file import WeightTable, sealed


def refit(source: Source, folder: Path, destination: Path) -> None:
    bundle = read_bundle(folder)
    require_replaceable(destination)
    with new_context():
        weights = _weights_for(bundle, source)
        is_cuda = "cuda" in bundle.fields
        listed, arrays = raw_form(weights) if is_cuda else prepared_form(_prepared(bundle, weights))
    file = sealed(arrays, bundle.fields["weights_seed"])
    write_bundle(destination, bundle.origin, bundle.fields | listed, bundle.files, file)


def _weights_for(bundle: Bundle, source: Source) -> Weights:
    """The outlines explain a difference. What proves that there is none is the imported IR."""
    if not bundle.origin.graph:
        raise UsageError(
            f"{bundle.folder} does not record its ONNX graph, and so cannot be refitted. "
            "Compile the model again."
        )
    model = load_model(source)
    if difference := first_difference(bundle.origin.graph, outline(model)):
        raise _refusal(bundle, difference)
    shapes = {spec.name: spec.shape for spec in manifest_from(bundle.fields).fed_inputs}
    module, weights = import_model(model, shapes)
    if imported_digest(module) != bundle.origin.imported:
        module, weights = import_model(model, shapes, as_in_0_1_0=True)
    for name, value in WeightTable.from_fields(bundle.fields).fixed.items():
        if weights.fixed.get(name) != value:
            raise _refusal(bundle, f"{name!r} was compiled into the code with another value")
    if imported_digest(module) != bundle.origin.imported:
        raise _refusal(
            bundle,
            "a Constant node that was compiled into the code has another value, or another "
            "version of Stepwell made the bundle",
        )
    return weights


def _refusal(bundle: Bundle, difference: str) -> UsageError:
    return UsageError(
        f"the model does not have the graph of {bundle.folder}: {difference}. "
        "Compile it with -o in place of --refit."
    )


def _prepared(bundle: Bundle, weights: Weights) -> PreparedWeights:
    program = read_cpu_program(bundle)
    if program.cpu.obstacle:
        return prepare_here(planned_module(bundle), cpu_pipeline(bundle.origin.opt_level), weights)
    return Executable(program, threads=1).prepare(weights)
