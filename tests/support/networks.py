"""A small network that meets every graph pass."""

from support.models import constant, graph


def small_network():
    return graph(
        """float[1,16,14,14] x, float[16,16,3,3] w_a, float[16] w_s, float[16] w_pos_v,
           float[16,16,3,3] w_b, float[16,8,2,2] w_c, float[24,8,1,1] w_d, float[24,10] w_e""",
        f"""[first] a = Conv <pads = [1,1,1,1]> (x, w_a)
            [norm] n = BatchNormalization (a, w_s, w_s, w_s, w_pos_v)  [relu] r = Relu (n)
            [strided] b = Conv <strides = [2,2], pads = [1,0,0,1]> (r, w_b)
            [leak] l = LeakyRelu (b)
            [up] c = ConvTranspose <strides = [2,2]> (l, w_c)
            [pool] p = MaxPool <kernel_shape = [2,2], pads = [1,1,0,0]> (c)
            [mix] d = Conv (p, w_d)  [mean] g = GlobalAveragePool (d)
            [shape] {constant("flat", [1, 24])}  [view] f = Reshape (g, flat)
            [last] y = MatMul (f, w_e)""",
    )
