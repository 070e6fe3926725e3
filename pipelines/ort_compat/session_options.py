"""ONNX Runtime's options and providers, and the settings that they stand for here."""

import enum
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from stepwell.runtime.errors import DeviceError, UsageError
from stepwell.runtime.process.entries import import_native

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

ProviderOptions: TypeAlias = Mapping[str, Any]
Providers: TypeAlias = Sequence[str | tuple[str, ProviderOptions]]


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class SessionOptions:
    """Threads, the optimisation level and dimension overrides count.

    The rest steer parts of ONNX Runtime that Stepwell does not have, and change no result.
    """

    intra_op_num_threads: int = 0
    """0 is every available CPU."""
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    dimensions: dict[str, int] = field(default_factory=dict)
    config: dict[str, str] = field(default_factory=dict)

    def add_free_dimension_override_by_name(self, name: str, extent: int) -> None:
        self.dimensions[name] = extent

    def add_session_config_entry(self, key: str, value: str) -> None:
        self.config[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self.config:
            raise UsageError(f"the options have no entry {key!r}. Add it first.")
        return self.config[key]

    @property
    def opt_level(self) -> int:
        """ONNX Runtime keeps its fast kernels at every level, so none of them is -O0 or -O1."""
        if (level := self.graph_optimization_level) not in list(GraphOptimizationLevel):
            raise UsageError(f"{level!r} is not a GraphOptimizationLevel. Use one of its members.")
        return 3 if level == GraphOptimizationLevel.ORT_ENABLE_ALL else 2

    def warn_of_unwritten_files(self) -> None:
        for option, cure in (
            ("enable_profiling", "profile"),
            ("optimized_model_filepath", "compile"),
        ):
            if getattr(self, option):
                warnings.warn(f"{option} writes no file. See `stepwell {cure}`.", stacklevel=3)


@dataclass(slots=True)
class RunOptions:
    terminate: bool = False
    """Refuses a run that has yet to start. One that has started finishes."""
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    config: dict[str, str] = field(default_factory=dict)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self.config[key] = value


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    """CUDA is among them only where there is a GPU."""
    try:
        import_native("stepwell.pipelines.backends.registry").backend_for("cuda")
    except DeviceError:
        return [CPU]
    return [CUDA, CPU]


def get_device() -> str:
    return "GPU" if CUDA in get_available_providers() else "CPU"


def set_default_logger_severity(severity: int) -> None:
    """Stepwell keeps no log, so every severity is already met."""


def chosen_providers(
    providers: Providers | None, options: Sequence[ProviderOptions] | None
) -> dict[str, dict[str, Any]]:
    """Those that can run here, with their options, in the order given. The CPU always can."""
    listed = _with_options(providers or [], options)
    available = get_available_providers() if CUDA in listed else [CPU]
    if missing := [name for name in listed if name not in available]:
        warnings.warn(
            f"{', '.join(map(repr, missing))} cannot be used here. "
            f"The available providers are: {', '.join(get_available_providers())}.",
            stacklevel=4,
        )
    chosen = {name: given for name, given in listed.items() if name in available}
    chosen.setdefault(CPU, {})
    return chosen


def _with_options(
    providers: Providers, options: Sequence[ProviderOptions] | None
) -> dict[str, dict[str, Any]]:
    if isinstance(providers, str) or (options is not None and len(options) != len(providers)):
        raise UsageError("providers must be a list, and provider_options one of the same length.")
    listed: dict[str, dict[str, Any]] = {}
    for entry, separate in zip(providers, options or [{}] * len(providers), strict=True):
        match (entry, separate) if isinstance(entry, str) else entry:
            case (str(name), Mapping() as given):
                listed.setdefault(name, dict(given))
            case _:
                raise UsageError(
                    f"{entry!r} is not a provider. Give its name, or its name and a dict."
                )
    return listed
