"""Random chains of the operators that set, follow or change a layout, against ONNX Runtime."""

import math

import numpy as np

from support.models import attributes, constant, graph, tensor
from support.referee import expected_outputs
from support.sweeps import pick

LARGEST = 40_000  # elements


class Chain:
    """Each method appends one operator to a 4-D tensor, and keeps track of its shape."""

    def __init__(self, generator):
        self.random = generator
        self.shape = [pick(generator, [1, 1, 2]), pick(generator, [3, 8, 16, 20])]
        self.shape += generator.integers(3, 14, 2).tolist()
        self.inputs, self.nodes = [tensor("t0", self.shape)], []
        self.history = [("t0", list(self.shape))]

    def add(self, operator, *operands, shape=None, **settings):
        name, listed = f"t{len(self.history)}", ", ".join([self.history[-1][0], *operands])
        self.nodes.append(f"{name} = {operator} {attributes(**settings)} ({listed})")
        self.shape = [int(n) for n in (self.shape if shape is None else shape)]
        self.history.append((name, list(self.shape)))

    def weight(self, *shape, prefix="w_"):
        self.inputs.append(tensor(name := f"{prefix}{len(self.inputs)}", shape))
        return name

    def values(self, listed):
        self.nodes.append(constant(name := f"c{len(self.nodes)}", listed))
        return name

    def resized(self, axis, extent):
        return [extent if number == axis else n for number, n in enumerate(self.shape)]

    def conv(self):
        batch, channels, *sizes = self.shape
        groups = pick(self.random, [1, 1, channels])
        features = channels if groups > 1 else pick(self.random, [2, 8, 16, 21, 32])
        taps, stride = pick(self.random, [1, 3, 3]), pick(self.random, [1, 1, 2])
        operands = self.weight(features, channels // groups, taps, taps), self.weight(features)
        shape = [batch, features, *(math.ceil(n / stride) for n in sizes)]
        settings = {"group": groups, "pads": [taps // 2] * 4, "strides": [stride] * 2}
        self.add("Conv", *operands, shape=shape, **settings)

    def conv_transpose(self):
        batch, channels, height, width = self.shape
        features = pick(self.random, [3, 16])
        shape = [batch, features, 2 * height + 1, width + 1]
        self.add(
            "ConvTranspose", self.weight(channels, features, 3, 2), shape=shape, strides=[2, 1]
        )

    def pool(self):
        kind, shape = (
            pick(self.random, ["Max", "Average"]),
            self.resized(2, (self.shape[2] + 1) // 2),
        )
        self.add(f"{kind}Pool", shape=shape, kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1])

    def batch_norm(self):
        parameters = [self.weight(self.shape[1]) for _ in range(3)]
        self.add("BatchNormalization", *parameters, self.weight(self.shape[1], prefix="w_pos_"))

    def transpose(self):
        order = pick(self.random, [[0, 2, 3, 1], [0, 3, 1, 2], self.random.permutation(4)])
        self.add("Transpose", shape=[self.shape[axis] for axis in order], perm=order)

    def reshape(self):
        axis, shape = self.random.integers(3), list(self.shape)
        merged = shape[axis] * shape[axis + 1]
        shape[axis] = pick(self.random, [n for n in range(1, merged + 1) if merged % n == 0])
        shape[axis + 1] = merged // shape[axis]
        self.add("Reshape", self.values(shape), shape=shape)

    def slice(self):
        axis, step = self.random.integers(4), pick(self.random, [1, 1, 2, -1, -3])
        start = self.random.integers(self.shape[axis])
        operands = [self.values([n]) for n in (start, 9999 * step, axis, step)]
        shape = self.resized(axis, len(range(self.shape[axis])[start::step]))
        self.add("Slice", *operands, shape=shape)

    def pad(self):
        mode = pick(self.random, ["constant", "constant", "edge", "reflect"])
        pads = np.minimum(self.random.integers(0, 3, 8), np.tile(self.shape, 2) - 1)
        self.add("Pad", self.values(pads), shape=pads[:4] + self.shape + pads[4:], mode=mode)

    def concat(self):
        axis = self.random.integers(4)
        shape = self.resized(axis, 2 * self.shape[axis])
        self.add("Concat", self.earlier(), shape=shape, axis=axis)

    def resize(self):
        mode, shape = pick(self.random, ["nearest", "linear"]), self.resized(3, 2 * self.shape[3])
        self.add("Resize", '""', self.values([1.0, 1.0, 1.0, 2.0]), shape=shape, mode=mode)

    def gather(self):
        axis = self.random.integers(4)
        indices = self.random.integers(-self.shape[axis], self.shape[axis], 5)
        self.add("Gather", self.values(indices), shape=self.resized(axis, 5), axis=axis)

    def reduce(self):
        axis, operator = self.random.integers(4), pick(self.random, ["ReduceMean", "ReduceMax"])
        self.add(operator, self.values([axis]), shape=self.resized(axis, 1))

    def matmul(self):
        columns = pick(self.random, [1, 7, 16, 40])
        self.add("MatMul", self.weight(self.shape[3], columns), shape=self.resized(3, columns))

    def softmax(self):
        self.add("Softsign")  # large values would make Softmax ill-conditioned
        self.add("Softmax", axis=self.random.integers(4))

    def broadcast(self):
        shape = [n if self.random.random() < 0.5 else 1 for n in self.shape]
        operator = pick(self.random, ["Add", "Mul", "Sub", "Max"])
        self.add(operator, self.weight(*shape[self.random.integers(4) :]))

    def residual(self):
        self.add("Add", self.earlier())

    def activation(self):
        self.add(pick(self.random, ["Relu", "LeakyRelu", "Abs", "Neg"]))

    def earlier(self):
        return pick(self.random, [name for name, shape in self.history if shape == self.shape])


KEEPING_SIZE = [
    *(Chain.transpose, Chain.transpose, Chain.reshape, Chain.slice, Chain.pool, Chain.reduce),
    *(Chain.batch_norm, Chain.softmax, Chain.broadcast, Chain.residual, Chain.activation),
]
GROWING = [
    *(Chain.conv, Chain.conv, Chain.conv, Chain.conv_transpose, Chain.matmul),
    *(Chain.pad, Chain.concat, Chain.resize, Chain.gather),
]


def layout_chain(generator, seed):
    chain = Chain(generator)
    for _ in range(generator.integers(3, 10)):
        pick(generator, KEEPING_SIZE + GROWING * (math.prod(chain.shape) < LARGEST))(chain)
    outputs = dict.fromkeys([chain.history[-1][0], pick(generator, chain.history[1:])[0]])
    case = graph(", ".join(chain.inputs), "\n".join(chain.nodes), ", ".join(outputs), seed=seed)
    return case, expected_outputs(case)
