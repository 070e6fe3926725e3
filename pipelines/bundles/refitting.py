"""Gives a bundle the weights of another model with the same graph. Its code stays as it is."""

from pathlib import Path

import onnx

from stepwell.dialects.builtin import new_context
from stepwell.dialects.onnx.importer import import_model
from stepwell.dialects.onnx.loading.dimensions import OpenDimensions
from stepwell.dialects.onnx.loading.models import Source, load_model
from stepwell.dialects.onnx.loading.types import to_array
from stepwell.pipelines.backends.registry import BACKENDS
from stepwell.pipelines.driver.provenance import (
    first_difference,
    folded_values,
    imported_digest,
    outline,
)
from stepwell.runtime.bundles.bundle import (
    Bundle,
    manifest_from,
    read_bundle,
    require_replaceable,
)
from stepwell.runtime.bundles.weights_file import WeightTable
from stepwell.runtime.errors import UsageError
from stepwell.runtime.loading import backend_name
from stepwell.runtime.program import Weights, fingerprint


def refit(source: Source, folder: Path, destination: Path) -> None:
    bundle = read_bundle(folder)
    require_replaceable(destination)
    with new_context():
        BACKENDS[backend_name(bundle)].refit(bundle, _weights_for(bundle, source), destination)


def _weights_for(bundle: Bundle, source: Source) -> Weights:
    """Those that the bundle's code takes, whatever today's importer would ask for."""
    if not bundle.origin.graph:
        raise UsageError(
            f"{bundle.folder} does not record its ONNX graph, and so cannot be refitted. "
            "Compile the model again."
        )
    model = load_model(source)
    if difference := first_difference(bundle.origin.graph, outline(model)):
        raise _refusal(bundle, difference)
    table = WeightTable.from_fields(bundle.fields)
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    for name, value in table.fixed.items():
        if fingerprint(to_array(initializers[name], f"initializer {name!r}")) != value:
            raise _refusal(bundle, f"{name!r} was compiled into the code with another value")
    arrays = dict(_imported_weights(bundle, model))
    for name in table.declared_specs.keys() - arrays.keys():
        arrays[name] = to_array(initializers[name], f"initializer {name!r}")
    return table.filled(arrays)


def _imported_weights(bundle: Bundle, model: onnx.ModelProto) -> Weights:
    """Equal IR proves that the code suits the model. So do equal folded values, in any version.

    0.1.0 did not record those. Its bundles need that only where their outline leaves some out.
    """
    origin, manifest = bundle.origin, manifest_from(bundle.fields)
    shapes, sizes = {spec.name: spec.shape for spec in manifest.fed_inputs}, manifest.sizes
    typical = dict(zip(sizes.symbols, sizes.typical, strict=True)) if sizes else {}
    dimensions = OpenDimensions(typical) if sizes else None
    module, weights = import_model(model, shapes, dimensions=dimensions)
    if imported_digest(module) == origin.imported:
        return weights
    recorded = origin.folded or {"types": sorted(weights.folded), "sha256": None}
    if folded_values(model, recorded["types"]) == recorded and _tables_fit(bundle, model, weights):
        return weights
    if origin.folded is None:
        module, weights = import_model(model, shapes, as_in_0_1_0=True)
        if imported_digest(module) == origin.imported:
            return weights
    raise _refusal(bundle, "a constant that was compiled into the code has another value")


def _tables_fit(bundle: Bundle, model: onnx.ModelProto, weights: Weights) -> bool:
    """Whether the importer derives just those weights that the bundle takes beside initializers."""
    initializers = {tensor.name for tensor in model.graph.initializer}
    old, new = (
        {spec for spec in table.declared_specs.values() if spec.name not in initializers}
        for table in (WeightTable.from_fields(bundle.fields), WeightTable.of(weights))
    )
    return old == new


def _refusal(bundle: Bundle, difference: str) -> UsageError:
    return UsageError(
        f"the model does not have the graph of {bundle.folder}: {difference}. "
        "Compile it with -o in place of --refit."
    )
