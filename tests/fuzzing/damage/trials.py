"""From a seed to a damaged file, and to what came of using it."""

import contextlib
import shutil
import tempfile
import warnings
from pathlib import Path
from random import Random

import pytest

import stepwell
from fuzzing.campaign import Limits
from fuzzing.damage.arrays import Arrays
from fuzzing.damage.models import Models
from fuzzing.damage.products import Bundles, Cache, Logs, Profiles
from simulator.installing import simulated_gpu
from stepwell.runtime.cuda.device import open_device

LIMITS = Limits(seconds=20, memory=2 << 30)
# For each kind: its percentage of a campaign, its originals, and how one is damaged and used.
KINDS = {
    "model-fields": (25, "models", Models.fields),
    "model-for-cuda": (2, "models", Models.for_cuda),
    "model-by-command": (2, "models", Models.by_command),
    "model-to-quantize": (1, "models", Models.to_quantize),
    "model-bytes": (14, "models", Models.bytes),
    "model-text": (12, "models", Models.text),
    "external-data": (1, "models", Models.external_data),
    "cpu-bundle-file": (5, "cpu", Bundles.file),
    "cpu-bundle-manifest": (3, "cpu", Bundles.manifest),
    "cuda-bundle-file": (4, "cuda", Bundles.file),
    "cuda-bundle-manifest": (3, "cuda", Bundles.manifest),
    "cache-entry": (3, "cache", Cache.entry),
    "log-text": (2, "logs", Logs.text),
    "log-fields": (4, "logs", Logs.fields),
    "profile": (3, "profiles", Profiles.current),
    "old-profile": (4, "profiles", Profiles.without_checksum),
    "npy": (4, "arrays", Arrays.npy),
    "npz": (4, "arrays", Arrays.npz),
    "pb": (4, "arrays", Arrays.pb),
}
# Seeds take kinds in turn from this, so that any hundred in a row have them all.
_DECK = Random(0).sample(list(KINDS), 100, counts=[share for share, *_ in KINDS.values()])


@contextlib.contextmanager
def prepared(only=None, keep=None):
    """Makes the originals, and gives the trial. `only` is a kind. Failures stay in `keep`."""
    with (
        tempfile.TemporaryDirectory(prefix="stepwell-damage-") as name,
        pytest.MonkeyPatch.context() as patch,
        simulated_gpu(),
    ):
        home = Path(name)
        patch.setenv("STEPWELL_CACHE_DIR", str(home / "cache"))
        originals = {
            "models": Models(),
            "cpu": Bundles(home, "cpu"),
            "cuda": Bundles(home, "cuda"),
            "cache": Cache(home),
            "logs": Logs(home),
            "profiles": Profiles(home),
            "arrays": Arrays(),
        }

        def trial(seed):
            open_device.cache_clear()  # unlike a real GPU, the simulated one survives a fork
            _, source, use = KINDS[kind := only or _DECK[seed % len(_DECK)]]
            Path(keep or home).mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=f"{seed}-", dir=keep or home))
            outcome = _outcome(use, originals[source], Random(seed), folder)
            shutil.rmtree(folder)
            return [(kind, outcome)]

        yield trial


def _outcome(use, *arguments):
    try:
        with warnings.catch_warnings(action="ignore"):
            return use(*arguments)
    except stepwell.CompilerError:  # which blames the compiler, and names no cause in the file
        raise
    except stepwell.StepwellError as error:
        assert not isinstance(error, stepwell.DeviceError) or "cannot allocate" in str(error)
        return "refused"
