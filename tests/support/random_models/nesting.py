"""Random nests of If, Loop and Scan, full of the views and aliases that planning must get right."""

import itertools

from support.control_flow import body, branches, loop, number
from support.models import constant, graph
from support.reference import expected_outputs
from support.sweeps import pick

_CONSTANTS = {"one": [1], "two": [2], "four": [4], "six": [6], "start": [0], "whole": [4, 4]}
_CONSTANTS |= {"flat": [2, 8], "pads": [1, 0, 1, 0]}
# Each keeps the shape [4, 4], and small values small. `t` is for names of its own.
_OPS = [
    "{y} = Identity ({a})",
    "{y} = Transpose ({a})",
    "{t} = Add ({a}, {b})  {y} = Sin ({t})",
    "{t} = MatMul ({a}, {b})  {y} = Sin ({t})",
    "{t} = MatMul ({a}, w_)  {y} = Tanh ({t})",
    "{y} = Softmax ({a})",
    "{y} = ConstantOfShape (whole)",
    "{t} = Reshape ({a}, flat)  {y} = Reshape ({t}, whole)",
    "{t} = Pad ({a}, pads)  {y} = Slice ({t}, two, six, start)",
    "{t} = Slice ({a}, one, four, one)  {t}b = Slice ({b}, start, one, one)"
    "  {y} = Concat <axis = 1> ({t}, {t}b)",
    "{t} = Concat <axis = 0> ({a}, {b})  {y} = Slice ({t}, two, six, start)",
]


def nested_control_flow(generator, seed):
    nodes, outputs = _Writer(generator).block(["x", "z", "w_"], ["c", "d"], results=3, depth=3)
    constants = " ".join(itertools.starmap(constant, _CONSTANTS.items()))
    inputs = "float[4,4] x, float[4,4] z, float[4,4] w_, bool c, bool d"
    case = graph(inputs, f"{constants} {nodes}", ", ".join(outputs), opset=17, seed=seed)
    return case, expected_outputs(case)


def _declared(names):
    return ", ".join(f"float[4,4] {name}" for name in names)


class _Writer:
    def __init__(self, generator):
        self._generator, self._numbers = generator, itertools.count()

    def block(self, tensors, flags, results, depth, names=None):
        """Nodes, and the names of their results."""
        tensors, nodes = list(tensors), []
        for _ in range(self._generator.integers(1, 5)):
            nests = self._generator.random() < (0, 0.15, 0.3, 0.7)[depth]
            write = self._pick([self._if, self._loop, self._scan]) if nests else self._op
            text, made = write(tensors, flags, depth - 1)
            nodes.append(text)
            tensors += made
        names = names or self._names(results)
        nodes += [f"{name} = Identity ({self._pick(tensors[-4:])})" for name in names]
        return "\n".join(nodes), names

    def _op(self, tensors, flags, depth):
        y, t = self._names(2)
        return self._pick(_OPS).format(
            y=y, t=t, a=self._pick(tensors[-3:]), b=self._pick(tensors)
        ), [y]

    def _if(self, tensors, flags, depth):
        made, inner = self._names(2), self._names(2)
        both = [self.block(tensors, flags, 2, depth, inner)[0] for _ in range(2)]
        return (
            f"{', '.join(made)} = {branches(*both, _declared(inner))} ({self._pick(flags)})",
            made,
        )

    def _loop(self, tensors, flags, depth):
        states, made = self._names(2), self._names(2)
        index, given, more, later, limit, last = self._names(6)
        nodes, results = self.block(tensors + states, [*flags, later], 2, depth)
        nodes = f"{later} = Cast <to = 9> ({index})  {nodes}"
        if stops := self._pick([False, True]):
            nodes += f" {number(last, self._pick([0, 1, 2]))}  {more} = Less ({index}, {last})"
        op = loop(_declared(states), _declared(results), nodes, stops, (index, given, more))
        operands = [limit, self._pick(["", *flags]), self._pick(tensors), self._pick(tensors)]
        trips = number(limit, self._pick([1, 2, 3]))
        return f"{trips}  {', '.join(made)} = {op} ({', '.join(operands)})", made

    def _scan(self, tensors, flags, depth):
        """Its sequence is made from one tensor, and the last two rows of its stack are summed."""
        state, row, final, stack, total, wide, sequence, axis, summed = self._names(9)
        nodes, results = self.block([*tensors, state, row], flags, 2, depth)
        along, onto, first, second = (self._pick(range(n)) for n in (3, 3, 2, 2))
        inner = body(_declared([state, row]), _declared(results), nodes)
        text = f"""{constant(axis, [along])}  {constant(summed, [onto])}
            {wide} = Unsqueeze ({self._pick(tensors)}, {axis})  {wide}b = Cos ({wide})
            {sequence} = Concat <axis = {along}> ({wide}, {wide}b, {wide})
            {final}, {stack} = Scan <body = {inner}, num_scan_inputs = 1,
                scan_input_axes = [{along}], scan_input_directions = [{first}],
                scan_output_axes = [{onto}], scan_output_directions = [{second}]>
                ({self._pick(tensors)}, {sequence})
            {stack}b = Slice ({stack}, one, four, {summed})
            {total} = ReduceSum <keepdims = 0> ({stack}b, {summed})"""
        return text, [final, total]

    def _pick(self, options):
        return pick(self._generator, options)

    def _names(self, count):
        return [f"v{next(self._numbers)}_" for _ in range(count)]
