import numpy as np

import stepwell
from support.models import graph


def test_the_current_folder_may_be_the_bundle(command, monkeypatch):
    stepwell.compile(graph("float[2] x", "y = Neg (x)").model).save("bundle")
    monkeypatch.chdir("bundle")
    command("run . --output ../out.npz")
    assert np.load("../out.npz")["y"].shape == (2,)
