"""Takes @main and @prepare from tensors to addresses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from mlir import ir

from stepwell.dialects.builtin import create, element_type, set_attribute, users
from stepwell.dialects.extents import Extent, is_open, symbols_of
from stepwell.dialects.ir import control, func, memref
from stepwell.dialects.ir.func import Function, Roles
from stepwell.dialects.ir.sizes import Definition, computed_symbols, has_open_extents, index_value
from stepwell.dialects.ir.tensor import Tensor
from stepwell.passes.base import Pass
from stepwell.passes.fusion.fuse_kernels import FuseKernels
from stepwell.passes.graph.outlining import KernelTable
from stepwell.passes.memory.appending import Append, find_appends
from stepwell.passes.memory.arena import Allocation, assign_offsets
from stepwell.passes.memory.buffer_kernels import BufferKernels
from stepwell.passes.memory.open_arena import OpenArena
from stepwell.passes.memory.placement import place_function
from stepwell.passes.memory.plan import (
    Binding,
    Check,
    Control,
    Instruction,
    Instructions,
    Place,
    note_lifetimes,
    with_halos_folded,
)
from stepwell.passes.target_info import target_info
from stepwell.runtime.memory import ALIGNMENT, round_up


@dataclass(frozen=True)
class PlanMemory(Pass):
    """Give every activation an offset in one arena, by liveness, and every weight one in a blob.

    Each entry point becomes `(weights, inputs..., outputs..., scratch)` on arrays of bytes, and
    does nothing but call kernels on views of those, in loops and branches where the model has them.
    """

    name = "plan-memory"
    alignment: int = ALIGNMENT
    """Of every allocation, in bytes."""
    promised_alignment: int = 1
    """Kernels are specialised to the alignment of their buffers, up to this many bytes."""
    fold_halos: bool = False
    """Whether the kernel that writes the inside of a pad also fills its border."""

    def apply(self, module: ir.Module) -> None:
        if func.is_planned(module):
            return
        # Whatever is in no kernel yet gets one of its own.
        FuseKernels(most_ops=1, whole_winograd=target_info(module).fuses_winograd).apply(module)
        kernels, entries = KernelTable(module), func.entry_points(module)
        blob = _Blob(entries[-1], self.alignment)
        defined = {each.name for each in map(Definition.of, entries[-1].graph_operations) if each}
        buffer_kernels = BufferKernels(kernels, self.promised_alignment, defined)
        for function in entries:
            planned = _EntryPoint(function, blob, self.fold_halos).build(module, buffer_kernels)
            planned.op.move_before(function.op)
            function.op.erase()
        kernels.erase_uncalled()


class _Blob:
    """The weights of @main, in the order of their first use, so that a run streams through them."""

    def __init__(self, main: Function, alignment: int) -> None:
        self.size, self.alignment = 0, alignment
        self.of_argument: dict[ir.Value, Place] = {}
        self.prepared: dict[int, Place] = {}
        self.copied: list[Roles] = []
        order = {op: n for n, op in enumerate([*main.operations, main.terminator])}
        roles = dict(zip(main.arguments, main.argument_roles, strict=True))
        weights = [value for value, role in roles.items() if func.INPUT not in role]
        for value in sorted(weights, key=lambda v: min((order[u] for u in users(v)), default=0)):
            self._add(value, roles[value])

    def _add(self, value: ir.Value, role: Roles) -> None:
        place = self.of_argument[value] = Place.fresh(Tensor.of(value))
        place.allocation.offset = self.size
        if func.PREPARED in role:
            self.prepared[role[func.PREPARED]] = place
        else:
            self.copied.append(
                {"name": role[func.WEIGHT], "offset": self.size, "size": place.allocation.size}
            )
        self.size = round_up(self.size + place.allocation.size, self.alignment)


class _EntryPoint:
    def __init__(self, function: Function, blob: _Blob, fold_halos: bool) -> None:
        self._function, self._blob = function, blob
        self._callers: dict[Allocation, Roles] = {}  # the arrays that the caller passes
        self._status: tuple[Place, Roles] | None = None
        self._computed = computed_symbols(function.operations)
        self._late_outputs: list[Place] = []
        self._roles = dict(zip(function.arguments, function.argument_roles, strict=True))
        arguments = [self._argument(value, role) for value, role in self._roles.items()]
        returned = zip(function.results, function.result_roles, strict=True)
        results = [self._result(n, value, role) for n, (value, role) in enumerate(returned)]
        appends = find_appends(function) if function.name == func.MAIN else {}
        for number, append in appends.items():
            self._note_append(results[number].allocation, append)
        instructions = place_function(function, arguments, results, appends)
        self._instructions = with_halos_folded(instructions) if fold_halos else instructions

    def _argument(self, value: ir.Value, role: Roles) -> Place:
        return self._blob.of_argument.get(value) or self._callers_array(value, role)

    def _result(self, number: int, value: ir.Value, role: Roles) -> Place:
        if func.OUTPUT in role:
            return self._callers_array(value, role)
        if func.FAULTS in role:
            self._status = Place.fresh(Tensor.of(value)), role
            return self._status[0]
        return self._blob.prepared[number]

    def _callers_array(self, value: ir.Value, role: Roles) -> Place:
        place = Place.fresh(Tensor.of(value))
        self._callers[place.allocation] = {**role, func.SHAPE: place.layout.shape}
        if any(each.name in self._computed for each in symbols_of(*place.layout.shape)):
            self._late_outputs.append(place)  # no caller can know its size
        return place

    def _note_append(self, output: Allocation, append: Append) -> None:
        past = self._roles[append.past.value][func.INPUT]
        note = {"input": past, "axis": append.axis, "rows": append.added}
        self._callers[output] = {**self._callers[output], func.APPENDS: note}

    def build(self, module: ir.Module, kernels: BufferKernels) -> Function:
        in_blob = [place.allocation for place in self._blob.of_argument.values()]
        late = [place.allocation for place in self._late_outputs]
        in_arena = self._arena_allocations({*in_blob, *self._callers}.difference(late))
        arena_size, scratch_role = self._lay_out(in_arena, has_open_extents(module))
        sizes = [self._blob.size, *(each.size for each in self._callers), arena_size]
        planned = Function.create(module, self._function.name, list(map(memref.bytes_type, sizes)))
        weights, *arrays, scratch = planned.arguments
        blocks = dict(zip(self._callers, arrays, strict=True))
        blocks |= dict.fromkeys(in_blob, weights) | dict.fromkeys(in_arena, scratch)
        for number, allocation in enumerate(blocks):
            allocation.number = number
        writer = _Writer(kernels, blocks)
        writer.write(self._instructions, planned.block)
        callers = [
            {**role, func.IN_ARENA: each.offset, func.ALLOCATION: each.number}
            if each in late
            else role
            for each, role in self._callers.items()
        ]
        self._finish(planned, [{func.COPIED: self._blob.copied}, *callers, scratch_role], writer)
        return planned

    def _lay_out(self, allocations: list[Allocation], is_open: bool) -> tuple[Extent, Roles]:
        """The arena's size, and the role of its argument."""
        if not is_open or self._function.name != func.MAIN:
            return assign_offsets(allocations, self._blob.alignment), {}
        arena = OpenArena(self._instructions, allocations, self._blob.alignment)
        self._instructions = arena.instructions
        return arena.sizes[-1], {func.ARENA: arena.sizes}

    def _arena_allocations(self, elsewhere: set[Allocation]) -> list[Allocation]:
        status = self._status[:1] if self._status else ()
        used = note_lifetimes(self._instructions, [*status, *self._late_outputs])
        return [allocation for allocation in used if allocation not in elsewhere]

    def _finish(self, planned: Function, roles: Sequence[Roles], writer: "_Writer") -> None:
        if self._status is None:
            planned.finish([], roles)
            return
        place, role = self._status
        with ir.InsertionPoint(planned.block):
            cell = writer.view(place)
            status = create("memref.load", [cell, index_value(0)], [cell.type.element_type])
        planned.finish([status.result], roles, [role])


@dataclass(frozen=True)
class _Writer:
    """Builds the ops of a planned entry point."""

    kernels: BufferKernels
    arrays: Mapping[Allocation, ir.Value]
    indices: tuple[ir.Value, ...] = ()
    """Of the for loops around the block that is being written."""
    extents: dict[Extent, ir.Value] = field(default_factory=dict, init=False)
    """The open ones that this block has spelled. Most of its ops would be their repeats."""

    def write(self, instructions: Instructions, block: ir.Block) -> None:
        for instruction in instructions:
            if isinstance(instruction, Instruction):
                self._call(instruction, block)
            elif isinstance(instruction, Control):
                with ir.InsertionPoint(block), instruction.op.location:
                    self._control_flow(instruction)
            else:
                with ir.InsertionPoint(block), instruction.location:
                    self._assertion(instruction)

    def view(self, place: Place) -> ir.Value:
        at, array = place.byte_offset, self.arrays[place.allocation]
        offset = control.index_of(at, self.indices) if at.terms else self._extent(at.constant)
        shape, element = (place.layout.span,), element_type(place.dtype)
        view = memref.view(array, offset, shape, element, self._extent)
        set_attribute(view, func.ALLOCATION, place.allocation.number)
        return view.result

    def _extent(self, extent: Extent) -> ir.Value:
        if not is_open(extent) or extent not in self.extents:
            self.extents[extent] = index_value(extent)
        return self.extents[extent]

    def _call(self, instruction: Instruction, block: ir.Block) -> None:
        name, symbols = self.kernels.for_instruction(instruction)
        with ir.InsertionPoint(block), instruction.op.location:
            views = list(map(self.view, instruction.places))
            call = func.call(name, [*views, *map(self._extent, symbols)])
        for attribute in func.NODES, func.DECLINED:
            if attribute in instruction.op.attributes:
                call.attributes[attribute] = instruction.op.attributes[attribute]

    def _assertion(self, step: Check | Binding) -> None:
        if isinstance(step, Check):
            step.requirement.build()
        elif isinstance(step.value, Place):
            Definition(step.symbol, self.view(step.value)).build()
        else:
            Definition(step.symbol, index_value(step.value)).build()

    def _control_flow(self, instruction: Control) -> None:
        if (flag := instruction.flag) is None:
            op = control.for_op(control.trip_count(instruction.op))
            blocks = [op.regions[0].blocks.append(ir.IndexType.get())]
        elif instruction.op.name == control.IF:
            blocks = [region.blocks.append() for region in control.if_op(self.view(flag)).regions]
        else:
            blocks = [control.while_op(lambda _: self.view(flag)).regions[1].blocks.append()]
        for instructions, block in zip(instruction.bodies, blocks, strict=True):
            replace(self, indices=(*self.indices, *block.arguments)).write(instructions, block)
            control.close(block)
