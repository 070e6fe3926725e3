"""Damaged input arrays. One that is accepted must be what NumPy or ONNX reads from the file."""

import io

import numpy as np
import onnx

import stepwell
from fuzzing.damage import mutations, protos
from stepwell.tools.common.feeds import read_feeds
from support.models import graph


class Arrays:
    def __init__(self):
        case = graph("float[2,3] x", "y = Neg (x)")
        self._model, self._array = stepwell.compile(case.model, threads=1), case.feeds["x"]

    def npy(self, random, folder):
        array = random.choice([self._array, np.asfortranarray(self._array, ">f4")])
        np.save(saved := io.BytesIO(), array)
        content = mutations.text(random, saved.getvalue())
        return self._use(folder / "x.npy", content, np.load)

    def npz(self, random, folder):
        random.choice([np.savez, np.savez_compressed])(saved := io.BytesIO(), x=self._array)
        content = mutations.binary(random, saved.getvalue())
        return self._use(folder / "x.npz", content, lambda _: self._array)  # it has checksums

    def pb(self, random, folder):
        tensor = onnx.numpy_helper.from_array(self._array, "x")
        if random.random() < 0.5:
            content = mutations.binary(random, tensor.SerializeToString())
        else:
            protos.damage(random, tensor)
            content = tensor.SerializeToString()
        return self._use(
            folder / "x.pb", content, lambda p: onnx.numpy_helper.to_array(onnx.load_tensor(p))
        )

    def _use(self, path, content, read):
        path.write_bytes(content)
        outputs = self._model.run(read_feeds([(None, path)], ["x"]))
        np.testing.assert_array_equal(outputs["y"], -read(path))
        return "right"
