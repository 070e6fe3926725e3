"""`InferenceSession`: a compiled model with the habits of ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stepwell.pipelines.cache.declarations import DeclaredValue
from stepwell.pipelines.cache.source import HashedSource
from stepwell.pipelines.entry import compile
from stepwell.pipelines.ort_compat.session_options import (
    CUDA,
    ProviderOptions,
    Providers,
    RunOptions,
    SessionOptions,
    chosen_providers,
)
from stepwell.runtime.errors import InputError, UsageError
from stepwell.runtime.memory import Array
from stepwell.runtime.program import TensorSpec

if TYPE_CHECKING:
    from stepwell.dialects.onnx.loading.models import Source

# Where ONNX's name for an element type is not NumPy's without its underscores.
_ELEMENT_NAMES = {
    "float32": "float",
    "float64": "double",
    "object": "string",
    "float4_e2m1fn": "float4e2m1",
    "float6_e2m3fn": "float6e2m3",
    "float6_e3m2fn": "float6e3m2",
    "float8_e8m0fnu": "float8e8m0",
}


@dataclass(frozen=True)
class NodeArg:
    """An input or output. An open dimension is its name, or None."""

    name: str
    type: str | None
    """Such as `tensor(float)`. None where it is not known before the first run."""
    shape: list[int | str | None]

    @staticmethod
    def of(spec: DeclaredValue | TensorSpec) -> NodeArg:
        element = None if spec.dtype is None else _tensor_type(spec.dtype)
        return NodeArg(spec.name, element, list(spec.shape or ()))


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Stands in for `onnxruntime.InferenceSession`. Any number of threads may call `run`."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[ProviderOptions] | None = None,
        *,
        disabled_optimizers: Sequence[str] = (),
        enable_fallback: bool = True,
        seed: int | None = None,
    ) -> None:
        """`disabled_optimizers` and `enable_fallback` name things that only ONNX Runtime has."""
        self._options = SessionOptions() if sess_options is None else sess_options
        if not isinstance(self._options, SessionOptions):
            raise UsageError(
                f"sess_options must be a stepwell.SessionOptions, not {sess_options!r}. "
                "Pass providers by name: providers=[...]."
            )
        self._options.warn_of_unwritten_files()
        self._source, self._seed = path_or_bytes, seed
        self._compile(providers, provider_options)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        """The outputs that are named, or with None all of them, in graph order."""
        if run_options is not None and run_options.terminate:
            raise UsageError("the run was not started, since run_options.terminate is set.")
        names = self._checked_names(output_names)
        outputs = self.model.run(self._as_arrays(input_feed))
        return list(map(outputs.__getitem__, names))

    def get_inputs(self) -> list[NodeArg]:
        return list(map(NodeArg.of, self.model.inputs))

    def get_outputs(self) -> list[NodeArg]:
        specs = {spec.name: spec for spec in self.model.outputs}
        return [NodeArg.of(specs[name]) for name in self._output_names]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(map(NodeArg.of, self._defaults))

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_providers(self) -> list[str]:
        """The first one runs the whole model."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {
            name: {key: str(value) for key, value in options.items()}
            for name, options in self._providers.items()
        }

    def get_session_options(self) -> SessionOptions:
        return self._options

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[ProviderOptions] | None = None,
    ) -> None:
        """Compiles the model again."""
        self._compile(providers, provider_options)

    def _compile(
        self, providers: Providers | None, provider_options: Sequence[ProviderOptions] | None
    ) -> None:
        chosen, options = chosen_providers(providers, provider_options), self._options
        source = HashedSource(self._source)
        named = source.declarations.inputs if options.dimensions else ()
        self.model = compile(
            source,
            opt_level=options.opt_level,
            shapes=_overridden_shapes(named, options.dimensions),
            threads=options.intra_op_num_threads or None,
            seed=self._seed,
            **(_cuda_arguments(chosen[CUDA]) if next(iter(chosen)) == CUDA else {}),
        )
        """The `stepwell.Model` behind the session."""
        declared = source.declarations  # by now the cache has them
        self._providers, self._metadata = chosen, ModelMetadata(**declared.metadata)
        self._output_names, self._defaults = declared.output_names, declared.defaults
        self._dtypes = {spec.name: spec.dtype for spec in (*declared.inputs, *self._defaults)}

    def _checked_names(self, names: Sequence[str] | None) -> Sequence[str]:
        if isinstance(names, str):
            raise InputError(f"output_names must be a list, as in [{names!r}], or None.")
        if unknown := [name for name in names or () if name not in self._output_names]:
            raise InputError(
                f"the model has no output named {', '.join(map(repr, unknown))}. "
                f"Its outputs are: {', '.join(map(repr, self._output_names))}."
            )
        return names or self._output_names

    def _as_arrays(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        """A list takes its input's type. Whatever else is wrong, the model reports."""
        if not isinstance(feeds, Mapping) or set(map(type, feeds.values())) == {np.ndarray}:
            return feeds
        try:
            return {
                name: np.array(feed, self._dtypes.get(name)) if isinstance(feed, list) else feed
                for name, feed in feeds.items()
            }
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"a list does not suit its input ({error}). Pass an array.") from None


def _tensor_type(dtype: np.dtype[Any]) -> str:
    """As operator schemas spell it, but with no import of onnx."""
    return f"tensor({_ELEMENT_NAMES.get(dtype.name, dtype.name.replace('_', ''))})"


def _overridden_shapes(
    inputs: Sequence[DeclaredValue], dimensions: Mapping[str, int]
) -> dict[str, Sequence[Any]]:
    """Of the inputs that `dimensions` changes. None leaves a dimension open."""
    return {
        spec.name: [dimensions.get(e) if isinstance(e, str) else e for e in spec.shape]
        for spec in inputs
        if spec.shape and any(extent in dimensions for extent in spec.shape)
    }


def _cuda_arguments(options: ProviderOptions) -> dict[str, Any]:
    try:
        device, tf32 = int(options.get("device_id", 0)), int(options.get("use_tf32", 0))
    except (TypeError, ValueError):
        raise UsageError(
            f"device_id and use_tf32 must be whole numbers, not those of {dict(options)}."
        ) from None
    return {"target": "cuda", "device": device, "precision": "tf32" if tf32 else "fp32"}
