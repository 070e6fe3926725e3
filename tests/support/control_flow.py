"""Models with branches and loops that several test files share."""

from support.models import graph


def body(inputs, outputs, nodes):
    return f"b ({inputs}) => ({outputs}) {{\n{nodes}\n}}"


def branches(then_nodes, else_nodes, outputs="float[] r"):
    both = (body("", outputs, nodes) for nodes in (then_nodes, else_nodes))
    return "If <then_branch = {}, else_branch = {}>".format(*both)


def loop(states, outputs, nodes, stops=False, names=("i", "go", "more")):
    """A body that `stops` computes its own condition. Nested loops need `names` of their own."""
    index, given, condition = names
    inputs = ", ".join(filter(None, [f"int64 {index}, bool {given}", states]))
    passed_on = "" if stops else f"{condition} = Identity ({given})"
    return f"Loop <body = {body(inputs, f'bool {condition}, {outputs}', f'{passed_on} {nodes}')}>"


def number(name, value):
    return f"{name} = Constant <value_{type(value).__name__} = {value}> ()"


def layers(trips):
    """A dense layer that is applied again and again, and its every result."""
    nodes = "p = MatMul (h, w_a)  q = Add (p, w_b)  n = Tanh (q)  row = Identity (n)"
    repeated = loop("float[] h", "float[] n, float[] row", nodes)
    return graph(
        "float[4,32] x, float[32,32] w_raw, float[32] w_b",
        f"""{number("m", trips)}  {number("scale", 0.1)}  w_a = Mul (w_raw, scale)
            [again] y, rows = {repeated} (m, , x)""",
        "y, rows",
    )


# Inside a counted loop: a branch on the index, states that trade places, a state that stays, a
# captured tensor as a state's next value, a padded convolution and a loop that stops by itself.
_HALVING = loop(
    "float[] v",
    "float[] half",
    f"""{number("two_f", 2.0)}  half = Div (v, two_f)  size = Abs (half)
        top = ReduceMax <keepdims = 0> (size)  large = Greater (top, two_f)""",
    stops=True,
    names=("j", "going", "large"),
)
_BY_PARITY = branches(
    "c = Conv <pads = [1,1,1,1]> (a, kept)  r = Add (c, stem)",
    f"{number('most', 6)}  r = {_HALVING} (most, go, a)",
)
_OUTER = loop(
    "float[] a, float[] b_, float[] kept, float[] other",
    "float[] a2, float[] b2, float[] kept2, float[] other2, float[] row, int64 index",
    f"""{number("two", 2)}  rest = Mod (i, two)  odd = Cast <to = 9> (rest)
        chosen = {_BY_PARITY} (odd)  a2 = Identity (b_)  b2 = Add (chosen, other)
        kept2 = Identity (kept)  other2 = Identity (stem)
        row = ReduceMax <axes = [1]> (chosen)  index = Identity (i)""",
)
NESTED = graph(
    "float[1,8,5,6] x, float[8,8,1,1] w_stem, float[8,8,3,3] w_loop",
    f"""{number("m", 5)}  stem = Conv (x, w_stem)
        y, z, unchanged, last, rows, indices = {_OUTER} (m, , stem, x, w_loop, x)""",
    "y, z, unchanged, last, rows, indices",
    opset=17,
)
