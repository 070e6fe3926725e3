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

from stepwell.dialects import func
from stepwell.dialects.builtin import erase_unused, set_attribute
from stepwell.dialects.func import Function, Roles
from stepwell.dialects.tensor import Tensor
from stepwell.passes.graph.outlining import Copier
from stepwell.pipelines.compilation import Compilation
from stepwell.pipelines.targets import target_of
from stepwell.pipelines.units import entry_module
from stepwell.runtime.memory import Array, allocate, round_up
from stepwell.runtime.model import Model
from stepwell.runtime.program import TensorSpec, Weights, fingerprint

_LEAST_SHARED = 1 << 14  # bytes; a smaller weight is cheaper to copy than to pass in every run


class SharedWeights:
    """Knows each weight by how it is made, and holds it for as long as some program does."""

    def __init__(self, initializers: Mapping[str, Array]) -> None:
        self._initializers = initializers
        self._held: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()

    def build(self, compilation: Compilation) -> tuple[Model, dict[str, Array]]:
        """The model, and the weights that each run must feed it."""
        module, weights = compilation.module, compilation.weights()
        compilation.pipeline.run(module, "optimize", "outline")
        compilation = replace(
            compilation, pipeline=replace(compilation.pipeline, optimize=(), outline=())
        )
        functions = func.functions(module)
        prepared = self._prepared(compilation) if func.PREPARE in functions else []
        if func.PREPARE in functions:
            functions[func.PREPARE].op.erase()
        main, feeds = functions[func.MAIN], {}
        roles = main.argument_roles
        for position, role in enumerate(roles):
            if func.PREPARED in role:
                array = prepared[role[func.PREPARED]]
            elif func.WEIGHT in role and weights[role[func.WEIGHT]].nbytes >= _LEAST_SHARED:
                array = self._raw(role[func.WEIGHT], weights)
            else:
                continue
            feeds[name := f"<weight {position}>"] = array
            roles[position] = {func.INPUT: name, func.DTYPE: array.dtype.name}
        main.update_signature(roles)
        return compilation.build(), feeds

    def _raw(self, name: str, weights: Weights) -> Array:
        array = np.require(weights[name], None, ["C", "A"])
        return self._held.setdefault(self._raw_key(name, weights), array)

    def _raw_key(self, name: str, weights: Weights) -> str:
        is_initializer = weights[name] is self._initializers.get(name)
        return f"initializer {name}" if is_initializer else fingerprint(weights[name])

    def _prepared(self, compilation: Compilation) -> list[Array]:
        """The results of @prepare."""
        prepare, weights = func.functions(compilation.module)[func.PREPARE], compilation.weights()
        raw_keys = (self._raw_key(role[func.WEIGHT], weights) for role in prepare.argument_roles)
        keys = _result_keys(prepare, raw_keys)
        found = {key: array for key in keys if (array := self._held.get(key)) is not None}
        if missing := {key: number for number, key in enumerate(keys) if key not in found}:
            module = _preparing_module(compilation.module, missing, weights)
            model = replace(compilation, module=module).build()
            feeds = {spec.name: weights[spec.name] for spec in model.inputs}
            found |= model.run(feeds, out=_in_one_block(model.outputs))
            self._held.update(found)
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
    target_of(source).attach_to(module)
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
