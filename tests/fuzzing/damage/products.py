"""Damaged files that Stepwell wrote. One that is accepted must give the undamaged result."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import stepwell
from fuzzing.damage import mutations
from stepwell.dialects.builtin import new_context
from stepwell.pipelines.backends.cpu.backend import CpuBackend
from stepwell.pipelines.backends.cpu.levels import cpu_pipeline
from stepwell.pipelines.backends.cpu.targets import machine_for
from stepwell.pipelines.driver.compilation import import_for
from stepwell.pipelines.records.log import LogWriter, Record, Scope
from stepwell.pipelines.tuning.tasks import kernel_tasks, layer_tasks
from support.models import graph
from support.reference import assert_agree, expected_outputs


def _layer(channels, size):
    return graph(
        f"float[1,{channels},{size},{size}] x, float[{channels},{channels},3,3] w_f, "
        f"float[{channels}] w_b",
        "c = Conv <pads = [1,1,1,1]> (x, w_f, w_b)  y = Relu (c)",
    )


def _with_a_changed_field(random, content):
    return json.dumps(mutations.fields(random, json.loads(content))).encode()


class Bundles:
    def __init__(self, home, target):
        self._case, self._original = _layer(2, 3), home / f"{target} bundle"
        model = stepwell.compile(self._case.model, target, threads=1)
        model.save(self._original)
        self._expected = model.run(self._case.feeds)

    def file(self, random, folder):
        shutil.copytree(self._original, folder, dirs_exist_ok=True)
        mutations.file(random, random.choice(sorted(folder.iterdir())))
        return self._use(folder)

    def manifest(self, random, folder):
        shutil.copytree(self._original, folder, dirs_exist_ok=True)
        change = random.choice([_with_a_changed_field, mutations.text])
        (path := folder / "manifest.json").write_bytes(change(random, path.read_bytes()))
        return self._use(folder)

    def _use(self, folder):
        np.testing.assert_equal(stepwell.load(folder).run(self._case.feeds), self._expected)
        return "right"


class Cache:
    def __init__(self, home):
        self._case, self._original = graph("float[4] x", "y = Neg (x)"), home / "small cache"
        self._expected = self._run_with(self._original)

    def entry(self, random, folder):
        shutil.copytree(self._original, folder, dirs_exist_ok=True)
        mutations.file(random, random.choice(sorted(p for p in folder.rglob("*") if p.is_file())))
        try:
            np.testing.assert_equal(self._run_with(folder), self._expected)
        except stepwell.StepwellError as error:
            raise AssertionError("a damaged cache may cost only time") from error
        return "right"

    def _run_with(self, cache):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("STEPWELL_CACHE_DIR", str(cache))
            return stepwell.compile(self._case.model, threads=1).run(self._case.feeds)


class Logs:
    """The original keeps the default choice of each task."""

    def __init__(self, home):
        self._case, path = _layer(8, 4), home / "log.jsonl"
        machine, pipeline = machine_for("cpu", 1), cpu_pipeline(3)
        log = LogWriter(path, Scope.of(CpuBackend(machine)))
        for tasks_of in layer_tasks, kernel_tasks:
            with new_context():
                for task in tasks_of(import_for(machine, self._case.model)[0], pipeline):
                    log.append(Record(task.name, task.default, "kept", 1.0, 2.0))
        self._lines = path.read_bytes().splitlines()
        self._expected = expected_outputs(self._case)

    def text(self, random, folder):
        return self._use(folder, mutations.text(random, b"\n".join(self._lines)))

    def fields(self, random, folder):
        """Half of the changes are to the schedule."""
        records = list(map(json.loads, self._lines))
        record = records.pop(random.randrange(len(records)))
        tuned = record | {"choice": mutations.fields(random, record["choice"])}
        records.append(random.choice([tuned, mutations.fields(random, record)]))
        return self._use(folder, "\n".join(map(json.dumps, records)).encode())

    def _use(self, folder, content):
        (path := folder / "log.jsonl").write_bytes(content)
        model = stepwell.compile(self._case.model, threads=1, records=path)
        assert_agree(model.run(self._case.feeds), self._expected)
        return "right"


class Profiles:
    def __init__(self, home):
        self._case, path = _layer(2, 3), home / "profile.json"
        self._expected = stepwell.quantize(self._case.model, [self._case.feeds], threads=1)
        self._expected.profile.save(path)
        self._original = path.read_bytes()

    def current(self, random, folder):
        assert self._quantized(random, folder, self._original) == self._expected.model
        return "right"

    def without_checksum(self, random, folder):
        """Other values may be as true as the old ones, so the model need only be sound."""
        fields = {name: v for name, v in json.loads(self._original).items() if name != "sha256"}
        model = self._quantized(random, folder, json.dumps(fields).encode())
        outputs = expected_outputs(replace(self._case, model=model))
        assert np.isfinite(outputs["y"]).all()
        return "right"

    def _quantized(self, random, folder, original):
        change = random.choice([_with_a_changed_field, _with_a_changed_field, mutations.text])
        (path := folder / "profile.json").write_bytes(change(random, original))
        return stepwell.quantize(self._case.model, profile=path).model
