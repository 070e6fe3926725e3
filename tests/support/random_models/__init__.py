"""Each function takes a generator and a seed, and gives a case and its expected outputs."""

from support.random_models.chains import layout_chain
from support.random_models.matrices import matmul, reduction
from support.random_models.rows import attention, normalisation
from support.random_models.windowed import conv, conv_transpose, pools

__all__ = [
    "attention",
    "conv",
    "conv_transpose",
    "layout_chain",
    "matmul",
    "normalisation",
    "pools",
    "reduction",
]
