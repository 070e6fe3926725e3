"""Compiles a planned module for a GPU: PTX for each kernel, through the cache."""

import dataclasses

from mlir import ir
from mlir.dialects import gpu

from stepwell.dialects import func, memref
from stepwell.dialects.builtin import body, nested_operations, operations
from stepwell.dialects.device import Gpu
from stepwell.dialects.func import Function
from stepwell.dialects.gpu import Grid
from stepwell.dialects.tensor_map import declared_tensor_maps
from stepwell.passes.base import Upstream, run_passes
from stepwell.pipelines.cache import CompiledObject, ObjectCache, cache_key
from stepwell.pipelines.levels import Pipeline
from stepwell.pipelines.manifest import read_manifest
from stepwell.pipelines.progress import progress_bar
from stepwell.pipelines.units import kernel_module, unit_text
from stepwell.runtime.cuda.program import CudaProgram, Kernel, Launch
from stepwell.runtime.errors import CompilerError

_TO_PTX = Upstream("gpu-module-to-binary{format=isa}")


def build_cuda_program(module: ir.Module, pipeline: Pipeline) -> CudaProgram:
    target, cache, listed = Gpu.of(module), ObjectCache(), func.kernels(module)
    kernels = {}
    with progress_bar(len(listed), "compiling kernels") as advance:
        for function in listed:
            key = cache_key(unit_text(function), target, *pipeline.schedule, *pipeline.lower)
            if (entry := cache.get(key)) is None:
                cache.put(key, entry := _compile(function, target, pipeline))
            kernels[function.name] = Kernel.from_fields(entry.code.decode(), entry.launch)
            advance()
    functions = func.functions(module)
    main, prepare = functions[func.MAIN], functions.get(func.PREPARE)
    return CudaProgram(
        manifest=read_manifest(module),
        architecture=target.architecture,
        exact_architecture=target.has_wgmma,
        overlap_launches=target.overlaps_launches,
        precision=target.precision,
        kernels=kernels,
        prepare=_launches(prepare) if prepare else (),
        main=_launches(main),
        status_offset=memref.read_view(main.results[0].owner.operands[0])[1]
        if main.results
        else None,
    )


def to_ptx(lowered: ir.Module) -> str:
    """The module is consumed. The translator aborts on an op of another dialect, so look first."""
    (device,) = operations(lowered.body)
    names = {op.name for top in operations(body(device)) for op in nested_operations(top)}
    if leftovers := sorted(name for name in names if not name.startswith(("llvm.", "nvvm."))):
        raise CompilerError(f"ops were not lowered to NVVM: {', '.join(leftovers)}")
    run_passes([_TO_PTX], lowered)
    (binary,) = operations(lowered.body)
    return str(gpu.ObjectAttr(binary.attributes["objects"][0]).object.decode().rstrip("\0"))


def _compile(function: Function, target: Gpu, pipeline: Pipeline) -> CompiledObject:
    module = kernel_module(function, target)
    run_passes(pipeline.schedule, module)
    (kernel,) = func.kernels(module)
    maps = list(map(dataclasses.asdict, declared_tensor_maps(kernel).values()))
    launch = {**dataclasses.asdict(Grid.of(kernel.op)), "tensor_maps": maps}
    run_passes(pipeline.lower, module)
    return CompiledObject(to_ptx(module).encode(), launch)


def _launches(entry: Function) -> tuple[Launch, ...]:
    def place(view: ir.Value) -> tuple[int, int]:
        block, offset = memref.read_view(view)
        return block.arg_number, offset

    calls = (op for op in entry.operations if op.name == "func.call")
    return tuple(Launch(func.callee(op), tuple(map(place, op.operands))) for op in calls)
