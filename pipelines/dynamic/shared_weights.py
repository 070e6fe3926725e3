"""Lets the programs that one model is compiled to, one for each shape, use one set of weights.

A static program owns a blob of weights. Here the large ones become inputs instead, and @prepare
becomes a program of its own, which computes only what no other shape has prepared yet.
"""

import hashlib
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
from mlir import ir

from stepwell.dialects.builtin import erase_unused, set_attribute
from stepwell.dialects.ir import func
from stepwell.dialects.ir.func import Function, Roles
from stepwell.dialects.ir.tensor import Tensor
from stepwell.passes.graph.outlining import Copier
from stepwell.pipelines.backends.base import Resident
from stepwell.pipelines.backends.registry import AnyBackend, backend_of
from stepwell.pipelines.backends.units import entry_module
from stepwell.pipelines.driver.compilation import Compilation
from stepwell.runtime.memory import Array, allocate, round_up
from stepwell.runtime.model import Model
from stepwell.runtime.program import TensorSpec, Weights, fingerprint

_LEAST_SHARED = 1 << 14  # bytes; a smaller weight is cheaper to copy than to pass in every run


class SharedWeights:
    """Knows each weight by how it is made, and holds it for as long as some program does."""

    def __init__(self, initializers: Mapping[str, Array], backend: AnyBackend) -> None:
        self._initializers, self._backend = initializers, backend
        self._held: weakref.WeakValueDictionary[str, Resident] = weakref.WeakValueDictionary()

    def build(self, compilation: Compilation) -> tuple[Model, dict[str, Resident]]:
        """The model, and its weights. A run must feed those that are among its inputs."""
        module, weights = compilation.module, compilation.weights()
        compilation.pipeline.run(module, "optimize", "outline")
        compilation = replace(
            compilation, pipeline=compilation.pipeline.without("optimize", "outline")
        )
        functions, prepared = func.functions(module), []
        if func.PREPARE in functions:
            prepared = self._prepared(compilation)
            functions[func.PREPARE].op.erase()
        shared = self._make_inputs(functions[func.MAIN], weights, prepared)
        self._backend.bind(model := compilation.build(), shared)
        return model, shared

    def _make_inputs(
        self, main: Function, weights: Weights, prepared: list[Resident]
    ) -> dict[str, Resident]:
        """Of the arguments that are shared. Gives their values."""
        roles, shared = main.argument_roles, {}
        for position, (argument, role) in enumerate(zip(main.arguments, roles, strict=True)):
            name = f"<weight {position}>"
            if func.PREPARED in role:
                shared[name], dtype = prepared[role[func.PREPARED]], Tensor.of(argument).dtype
            elif func.WEIGHT in role and weights[raw := role[func.WEIGHT]].nbytes >= _LEAST_SHARED:
                shared[name] = self._hold(self._raw_key(raw, weights), weights[raw])
                dtype = weights[raw].dtype
            else:
                continue
            roles[position] = {func.INPUT: name, func.DTYPE: dtype.name}
        main.update_signature(roles)
        return shared

    def _hold(self, key: str, array: Array) -> Resident:
        """What is held under `key`, which becomes `array` if nothing is."""
        if (held := self._held.get(key)) is None:
            held = self._held[key] = self._backend.resident(np.require(array, None, ["C", "A"]))
        return held

    def _raw_key(self, name: str, weights: Weights) -> str:
        is_initializer = weights[name] is self._initializers.get(name)
        return f"initializer {name}" if is_initializer else fingerprint(weights[name])

    def _prepared(self, compilation: Compilation) -> list[Resident]:
        """The results of @prepare."""
        prepare, weights = func.functions(compilation.module)[func.PREPARE], compilation.weights()
        raw_keys = (self._raw_key(role[func.WEIGHT], weights) for role in prepare.argument_roles)
        keys = _result_keys(prepare, raw_keys)
        found = {key: held for key in keys if (held := self._held.get(key)) is not None}
        if missing := {key: number for number, key in enumerate(keys) if key not in found}:
            module = _preparing_module(compilation.module, missing, weights)
            model = replace(compilation, module=module).build()
            feeds = {spec.name: weights[spec.name] for spec in model.inputs}
            made = model.run(feeds, out=_in_one_block(model.outputs))
            found |= {key: self._hold(key, array) for key, array in made.items()}
        return [found[key] for key in keys]


def _result_keys(prepare: Function, argument_keys: Iterable[str]) -> list[str]:
    """For each result, a hash of the ops and the weights that it is made from."""
    keys, scratch = dict(zip(prepare.arguments, argument_keys, strict=True)), ir.Module.create()
    for op in prepare.operations:
        copier = Copier(Function.create(scratch, "alone"))
        copy = copier.copy(op)
        if func.NODES in copy.attributes:
            del copy.attributes[func.NODES]
        copier.target.finish()
        text = copier.target.op.get_asm(use_local_scope=True, assume_verified=True)
        recipe = repr([text, *(keys[source] for source in copier.sources)])
        digest = hashlib.sha256(recipe.encode()).hexdigest()
        keys |= {result: f"{digest}.{number}" for number, result in enumerate(op.results)}
    return [keys[result] for result in prepare.results]


def _preparing_module(source: ir.Module, wanted: Mapping[str, int], weights: Weights) -> ir.Module:
    """A model whose inputs are raw weights, and whose outputs are the `wanted` results."""
    module = entry_module(source)
    backend_of(source).target.attach_to(module)
    functions = func.functions(module)
    functions[func.MAIN].op.erase()
    (prepare := functions[func.PREPARE]).rename(func.MAIN)
    results = {key: Tensor.of(prepare.results[number]) for key, number in wanted.items()}
    names = [role[func.WEIGHT] for role in prepare.argument_roles]
    roles: list[Roles] = [{func.INPUT: n, func.DTYPE: weights[n].dtype.name} for n in names]
    prepare.terminator.erase()
    prepare.finish([tensor.value for tensor in results.values()], roles)
    outputs = [{func.OUTPUT: key, func.DTYPE: each.dtype.name} for key, each in results.items()]
    set_attribute(prepare.op, "res_attrs", outputs)
    erase_unused(prepare.block)
    prepare.erase_unused_arguments(lambda _: True)
    return module


def _in_one_block(specs: Iterable[TensorSpec]) -> dict[str, Array]:
    """So that they share huge pages, as the weights of a blob do."""
    offsets, size = {}, 0
    for spec in specs:
        offsets[spec], size = size, round_up(size + spec.size)
    block = allocate(size, "the weights")
    return {
        spec.name: block[offset : offset + spec.size].view(spec.dtype).reshape(spec.shape)
        for spec, offset in offsets.items()
    }
