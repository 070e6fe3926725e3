"""Normalisations, softmaxes and attention, spelled as different exporters spell them."""

from support.models import attributes, constant, graph, tensor

_EPSILON = "eps = Constant <value_float = 0.00001> ()"
NORMS = {
    "layer": "n = LayerNormalization <axis = -1> (x, w_scale, w_shift)",
    "spelled": f"""{_EPSILON}  two = Constant <value_float = 2.0> ()
        m = ReduceMean <axes = [-1]> (x)  d = Sub (x, m)  s = Pow (d, two)
        v = ReduceMean <axes = [-1]> (s)  e = Add (v, eps)  r = Sqrt (e)
        u = Div (d, r)  t = Mul (u, w_scale)  n = Add (t, w_shift)""",
    "rms": f"""{_EPSILON}  s = Mul (x, x)  v = ReduceMean <axes = [-1]> (s)
        e = Add (v, eps)  r = Sqrt (e)  u = Div (x, r)  n = Mul (u, w_scale)""",
    "softmax": "n = Softmax (x)",
    "log-softmax": "n = LogSoftmax (x)",
    "two axes": "m = ReduceMax <axes = [-2, -1]> (x)  n = Sub (x, m)",
    "shared inside": "m = ReduceMean <axes = [-1]> (x)  also = Sub (x, m)  n = Softmax (also)",
}


def norm_case(kind, shape, ending="y = Identity (n)", seed=0):
    weights = [tensor(name, shape[-1:]) for name in ("w_scale", "w_shift") if name in NORMS[kind]]
    outputs = "y, also" if "also" in NORMS[kind] else "y"
    inputs = ", ".join([tensor("x", shape), *weights])
    return graph(inputs, f"{NORMS[kind]}  {ending}", outputs, opset=17, seed=seed)


def attention_case(batch, heads, queries, keys, depth, mask="padding", shared_keys=False, seed=0):
    own = 1 if shared_keys else heads
    inputs = [tensor("q", [batch, queries, heads, depth])]
    inputs += [tensor(name, [batch, keys, own, depth]) for name in "kv"]
    masking = {
        "none": ("", "masked = Identity (scaled)"),
        "padding": (tensor("m", [batch, 1, 1, keys]), "masked = Add (scaled, m)"),
        "boolean": (tensor("m", [queries, keys], "bool"), "masked = Where (m, scaled, low)"),
    }[mask]
    by_head = attributes(perm=[0, 2, 1, 3])
    nodes = f"""qt = Transpose {by_head} (q)  vt = Transpose {by_head} (v)
        kt = Transpose <perm = [0, 2, 3, 1]> (k)  scores = MatMul (qt, kt)
        root = Constant <value_float = {depth**0.5 * 2}> ()  low = Constant <value_float = -1e4> ()
        scaled = Div (scores, root)  {masking[1]}  p = Softmax (masked)  o = MatMul (p, vt)
        ot = Transpose {by_head} (o)  {constant("flat", [0, 0, -1])}  y = Reshape (ot, flat)"""
    return graph(", ".join(filter(None, [*inputs, masking[0]])), nodes, seed=seed)
