"""Has @main take large weights in fewer bytes, where their values allow it with no loss.

Most language models are trained in bfloat16 and exported as float32, and many use one matrix both
to embed tokens and to score them. Such a weight becomes a smaller argument, and generics that
restore it, which passes may then fold into its readers.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Hashable, Sequence

import ml_dtypes
import numpy as np
from mlir import ir

from stepwell.dialects.builtin import (
    FLOAT32,
    before,
    free_values,
    get_attribute,
    producer,
    set_attribute,
    users,
)
from stepwell.dialects.ir import func
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.func import Function
from stepwell.dialects.ir.tensor import Tensor, tensor_type
from stepwell.dialects.linalg import Generic, compute, transpose
from stepwell.dialects.views.contraction import Convolution
from stepwell.runtime.compaction import Compaction, Tie, fits_bfloat16, is_repeat, narrowed
from stepwell.runtime.deferred import Stored, elements, loaded
from stepwell.runtime.errors import ModelError
from stepwell.runtime.memory import Array
from stepwell.runtime.program import Weights

COMPACTION = "stepwell.compaction"  # on a module: as JSON, what new weights must go through

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_LEAST_ELEMENTS = 1 << 12
_PLACES, _RUN = 4, 256  # of a glance or a sample; and the elements that a sample has at each
_FEW_VALUES = 64  # in a sample
_LONGEST_FORMULA = 32  # ops between a weight and its reader


def compact(module: ir.Module, weights: Weights) -> Weights:
    """Rewrite an imported module. Gives the weights that it then takes."""
    main = func.functions(module)[func.MAIN]
    roles = zip(main.arguments, main.argument_roles, strict=True)
    arguments = {role[func.WEIGHT]: value for value, role in roles if func.WEIGHT in role}
    chooser = _Chooser(weights, arguments)
    ties = chooser.ties()
    if not (compaction := Compaction(chooser.narrowed.difference(ties), ties)):
        return weights
    _rewrite(main, arguments, compaction)
    attach_compaction(module, compaction)
    arrays = {name: chooser.stored(name) for name in weights if name not in ties}
    replaceable = weights.replaceable.difference(ties)
    return Weights(arrays, replaceable, weights.fixed, weights.folded, compaction)


def attach_compaction(module: ir.Module, compaction: Compaction) -> None:
    if compaction:
        set_attribute(module.operation, COMPACTION, json.dumps(compaction.fields()))


def compaction_of(module: ir.Module) -> Compaction:
    try:
        text = get_attribute(module.operation, COMPACTION, "null")
        return Compaction.from_fields(json.loads(text))
    except (TypeError, ValueError, KeyError, AttributeError):
        raise ModelError(f"the attribute {COMPACTION} is damaged. Save the stage again.") from None


class _Chooser:
    """A glance at a few elements rules out an ordinary weight."""

    def __init__(self, weights: Weights, arguments: dict[str, ir.Value]) -> None:
        self._weights, self._arguments = weights, arguments
        self._constants = set(arguments.values())
        self._glances = {
            name: _glance(each)
            for name, each in weights.stored.items()
            if each.size >= _LEAST_ELEMENTS
        }
        self._gains = functools.cache(self._would_gain)
        self.narrowed = frozenset(filter(self._can_narrow, self._glances))

    def stored(self, name: str) -> Stored:
        own = self._weights.stored[name]
        return narrowed(own) if name in self.narrowed else own

    def ties(self) -> dict[str, Tie]:
        """New weights replace both of a tied pair, or neither."""
        alike: dict[Hashable, list[str]] = defaultdict(list)
        for name, glance in self._glances.items():
            shape = tuple(sorted(self._arguments[name].type.shape))
            is_replaceable = name in self._weights.replaceable
            alike[is_replaceable, self.stored(name).dtype, shape, glance.tobytes()].append(name)
        ties = {}
        for names in (each for each in alike.values() if len(each) > 1):
            sources: list[str] = []
            for name in filter(self._gains, names):
                if tie := self._tie(name, sources):
                    ties[name] = tie
                else:
                    sources.append(name)
        return ties

    def _tie(self, name: str, sources: Sequence[str]) -> Tie | None:
        for source in sources:
            own, other = loaded(self.stored(name)), loaded(self.stored(source))
            for is_transposed in (False, True) if own.ndim == 2 else (False,):
                if is_repeat(own, other, is_transposed):
                    return Tie(source, is_transposed)
        return None

    def _can_narrow(self, name: str) -> bool:
        is_likely = self._glances[name].dtype == FLOAT32 and fits_bfloat16(self._glances[name])
        return is_likely and self._gains(name) and fits_bfloat16(self._weights.stored[name])

    def _would_gain(self, name: str) -> bool:
        is_streamed = _is_multiplied_or_gathered(self._arguments[name], self._constants)
        return is_streamed and not _is_placeholder(self._weights.stored[name])


def _glance(array: Stored) -> Array:
    """Of a matrix, elements that its transpose shares."""
    if len(array.shape) == 2:
        return _runs(array, min(array.shape), array.shape[1] + 1, length=1)
    return _runs(array, array.size, stride=1, length=1)


def _runs(array: Stored, count: int, stride: int, length: int) -> Array:
    """They begin at a few of `count` places, which are `stride` apart."""
    starts = (count * (2 * n + 1) // (2 * _PLACES) * stride for n in range(_PLACES))
    return np.concatenate([elements(array, start, start + length) for start in starts])


def _is_placeholder(array: Stored) -> bool:
    """Zeros, a mask or a table of whole numbers: what is later refitted with trained weights."""
    sample = _runs(array, array.size, stride=1, length=_RUN)
    with np.errstate(invalid="ignore"):
        is_whole = sample.dtype == FLOAT32 and bool((sample == np.rint(sample)).all())
    return is_whole or len(set(sample.view(f"u{sample.itemsize}").tolist())) <= _FEW_VALUES


def _is_multiplied_or_gathered(weight: ir.Value, weights: set[ir.Value]) -> bool:
    """Whether it, or what is made of it and other constants, is a matrix or a table."""
    pending = [weight]
    for value in pending:
        for op in dict.fromkeys(use.owner.operation for use in value.uses):
            if op.name == "tensor.extract" or _is_product(Generic.of(op)):
                return True
            if len(pending) < _LONGEST_FORMULA and _is_constant(op, weights):
                pending += op.results
    return False


def _is_product(generic: Generic | None) -> bool:
    return generic is not None and bool(generic.window) and not Convolution.of(generic)


def _is_constant(op: ir.Operation, weights: set[ir.Value]) -> bool:
    pending = [op]
    for each in pending:
        for value in (v for v in free_values(each) if v not in weights):
            if (maker := producer(value)) is None or len(pending) > _LONGEST_FORMULA:
                return False
            pending += [maker] * (maker not in pending)
    return True


def _rewrite(main: Function, arguments: dict[str, ir.Value], compaction: Compaction) -> None:
    roles, stored = main.argument_roles, {}
    for name in (each for each in arguments if each in compaction.narrowed):
        shape = Tensor.of(arguments[name]).shape
        stored[name] = Tensor(main.add_argument(tensor_type(shape, _BFLOAT16)), shape, _BFLOAT16)
        roles.append({func.WEIGHT: name})
    for name in *stored, *compaction.ties:
        source, is_transposed = compaction.ties.get(name, (name, False))
        with before(functools.reduce(_earlier, users(arguments[name]))):
            whole = _widened(stored[source]) if source in stored else Tensor.of(arguments[source])
            whole = transpose(whole, (1, 0)) if is_transposed else whole
        arguments[name].replace_all_uses_with(whole.value)
    main.update_signature(roles)
    main.erase_unused_arguments(lambda role: func.WEIGHT in role)


def _widened(tensor: Tensor) -> Tensor:
    return compute(tensor.shape, lambda at: cast(tensor[at], FLOAT32))


def _earlier(first: ir.Operation, second: ir.Operation) -> ir.Operation:
    return first if first.is_before_in_block(second) else second
