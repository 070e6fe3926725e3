"""Changes one field of an ONNX model, so that it still parses."""

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor
from onnx import AttributeProto, NodeProto, TensorProto, helper, numpy_helper

from fuzzing.damage import mutations

RANDOM_OPERATORS = ("Random", "Bernoulli", "Multinomial", "Dropout")  # which no reference can judge
_OPERATORS = sorted(
    {
        each.name
        for each in onnx.defs.get_all_schemas()
        if not each.name.startswith(RANDOM_OPERATORS)
    }
)
_ANY_FIELD_VALUES = {
    FieldDescriptor.TYPE_STRING: mutations.WORDS,
    FieldDescriptor.TYPE_BYTES: (b"", b"\xff", b"x"),
    FieldDescriptor.TYPE_FLOAT: mutations.REALS,
    FieldDescriptor.TYPE_DOUBLE: mutations.REALS,
    FieldDescriptor.TYPE_INT64: (0, 1, -1, *mutations.HUGE),
}


def damage(random, model):
    """A change that finds nothing to work on gives way to another."""
    original = model.SerializeToString()
    while model.SerializeToString() == original:
        random.choice(_CHANGES)(random, model)


def messages(message):
    """It, and all that it holds."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for each in value if field.is_repeated else [value]:
                yield from messages(each)


def _of(kind):
    """The decorated change is given one of the model's messages of that kind."""

    def decorate(change):
        def applied(random, model):
            if found := [each for each in messages(model) if isinstance(each, kind)]:
                change(random, random.choice(found), model)

        return applied

    return decorate


def _integers(random, values):
    values = list(values)
    if not values or random.random() < 0.3:
        return mutations.sequence(random, values) if values else [mutations.integer(random, 1)]
    place = random.randrange(len(values))
    values[place] = mutations.integer(random, values[place])
    return values


@_of(AttributeProto)
def _attribute(random, attribute, _):
    match attribute.type:
        case attribute.INT:
            attribute.i = mutations.integer(random, attribute.i)
        case attribute.INTS:
            attribute.ints[:] = _integers(random, attribute.ints)
        case attribute.FLOAT:
            attribute.f = random.choice(mutations.REALS)
        case attribute.FLOATS:
            attribute.floats[:] = mutations.sequence(random, attribute.floats)
        case attribute.STRING:
            attribute.s = mutations.binary(random, attribute.s)
        case attribute.STRINGS:
            attribute.strings[:] = mutations.sequence(random, attribute.strings)


@_of(NodeProto)
def _new_attribute(random, node, _):
    """One that the operator has, but that the node left at its default."""
    known = onnx.defs.get_schema(node.op_type).attributes if onnx.defs.has(node.op_type) else {}
    if absent := sorted(known.keys() - {each.name for each in node.attribute}):
        name = random.choice(absent)
        numbers = [mutations.integer(random, 1) for _ in range(random.choice([1, 2, 2, 4]))]
        real = random.choice(mutations.REALS)
        values = {"INT": numbers[0], "INTS": numbers, "FLOAT": real, "FLOATS": [real]}
        node.attribute.append(helper.make_attribute(name, values.get(known[name].type.name, "x")))


@_of(NodeProto)
def _wiring(random, node, model):
    """To a later node's output, among others, which makes a cycle."""
    nodes = [each for each in messages(model) if isinstance(each, NodeProto)]
    names = [name for each in nodes for name in [*each.input, *each.output]]
    ends = random.choice([node.input, node.input, node.output])
    if ends and random.random() < 0.7:
        ends[random.randrange(len(ends))] = random.choice([*names, "", "nowhere"])
    else:
        ends[:] = mutations.sequence(random, ends)


@_of(NodeProto)
def _operator(random, node, model):
    node.op_type = random.choice([*_OPERATORS, *[each.name for each in model.functions] * 100])


@_of(onnx.TensorShapeProto)
def _declared_shape(random, shape, _):
    extents = _integers(random, [each.dim_value for each in shape.dim])
    del shape.dim[:]
    for extent in extents:
        shape.dim.add(**{"dim_value": extent} if random.random() < 0.95 else {"dim_param": "n"})


@_of(onnx.TypeProto.Tensor | TensorProto)
def _element_type(random, typed, _):
    name = "data_type" if isinstance(typed, TensorProto) else "elem_type"
    setattr(typed, name, random.randrange(-1, 32))


@_of(TensorProto)
def _tensor_length(random, tensor, _):
    if tensor.raw_data and random.random() < 0.5:
        tensor.raw_data = bytes(mutations.sequence(random, tensor.raw_data))
    else:
        tensor.dims[:] = _integers(random, tensor.dims)


@_of(TensorProto)
def _tensor_values(random, tensor, _):
    """Of what may be a shape, axes, pads or scales. The tensor stays whole."""
    if tensor.external_data or tensor.data_type not in (tensor.INT64, tensor.INT32, tensor.FLOAT):
        return
    try:
        array = numpy_helper.to_array(tensor)
    except (ValueError, TypeError, MemoryError):  # it is damaged already
        return
    values = array.ravel().tolist()
    if array.dtype.kind == "i":
        values = np.array(_integers(random, values), np.int64)
    elif 0 < len(values) < 9:
        values[random.randrange(len(values))] = random.choice(mutations.REALS)
    changed = np.asarray(values).astype(array.dtype)
    shape = array.shape if changed.size == array.size else -1
    tensor.CopyFrom(numpy_helper.from_array(changed.reshape(shape), tensor.name))


@_of(onnx.OperatorSetIdProto)
def _opset(random, opset, _):
    opset.version = random.choice([random.randrange(30), mutations.integer(random, opset.version)])


@_of(object)
def _any_field(random, message, _):
    """Those that are set are the likelier."""
    present = [field for field, _ in message.ListFields()]
    field = random.choice([*present * 5, *message.DESCRIPTOR.fields])
    old = getattr(message, field.name)
    values = _ANY_FIELD_VALUES.get(field.type, range(1, 15))
    values = list(field.enum_type.values_by_number) if field.enum_type else values
    if field in present and field.is_repeated:
        changed = mutations.sequence(random, old)
        message.ClearField(field.name)
        getattr(message, field.name).extend(changed)
    elif field in present and (field.message_type or random.random() < 0.3):
        message.ClearField(field.name)
    elif field.message_type:
        old.add() if field.is_repeated else old.SetInParent()
    elif field.is_repeated:
        old.append(random.choice(values))
    else:
        setattr(message, field.name, random.choice(values))


_CHANGES = (
    *[_attribute, _tensor_values] * 3,
    *[_new_attribute, _declared_shape, _wiring, _any_field] * 2,
    *[_operator, _element_type, _tensor_length, _opset],
)
