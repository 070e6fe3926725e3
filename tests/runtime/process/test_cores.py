"""The default number of threads, on machines that are made of a few files."""

import os

import pytest

import stepwell
from stepwell.runtime.process import cores
from stepwell.runtime.process.cores import usable_cores
from support.bundles import execute, require_tools
from support.serving import layer, needs_proc

pytestmark = needs_proc
SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
PAIRED = {SIBLINGS.format(cpu): f"{cpu % 8},{cpu % 8 + 8}\n" for cpu in range(16)}


def version_1(quota, group="/docker/a b"):
    return {
        "proc/self/cgroup": f"3:cpuset:/other\n2:cpu,cpuacct:{group}\n0::/\n",
        "proc/self/mountinfo": "8 1 0:9 /other /sys/fs/cgroup/cpuset ro - cgroup  rw,cpuset\n"
        "9 1 0:8 /docker/a\\040b /sys/fs/cgroup/cpu ro master:1 - cgroup cgroup rw,cpu,cpuacct\n",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": f"{quota}\n",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    }


def version_2(quotas, group="/"):
    return {
        "proc/self/cgroup": f"0::{group}\n",
        "proc/self/mountinfo": "9 1 0:8 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n",
        **{f"sys/fs/cgroup/{name}/cpu.max": f"{n} 100000\n" for name, n in quotas.items()},
    }


# The files, how many of the first CPUs the process may use, and the answer.
CONTAINERS = {
    "nothing to read": ({}, 16, 16),
    "siblings": (PAIRED, 16, 8),
    "some siblings": (PAIRED, 10, 8),
    "few CPUs": (PAIRED | version_2({".": 600000}), 3, 3),
    "no quota, version 1": (PAIRED | version_1(-1), 16, 8),
    "no quota, version 2": (PAIRED | version_2({".": "max"}), 16, 8),
    "a quota, version 1": (version_1(250000), 16, 3),
    "a quota, version 2": (version_2({".": 200000}), 16, 2),
    "a tenth of a CPU": (version_2({".": 10000}), 16, 1),
}
SERVICES = {
    "its own quota": (version_2({"a": 400000, "a/b": 300000, "c": 100000}, "/a/b"), 16, 3),
    "its parent's quota": (version_2({"a": 400000, "a/b": "max"}, "/a/b"), 16, 4),
    "lines of another form": ({"proc/self/cgroup": "?\n", "proc/self/mountinfo": "?\n"}, 16, 16),
}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize("name", CONTAINERS | SERVICES)
def test_cores_and_quotas(name, tmp_path, monkeypatch):
    files, cpus, expected = (CONTAINERS | SERVICES)[name]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cpus)))
    assert usable_cores(write(tmp_path, files)) == expected


def test_they_are_the_default_of_compile_and_load(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 3)
    (model := stepwell.compile(layer())).save(tmp_path / "bundle")
    monkeypatch.setattr(cores, "usable_cores", lambda: 2)
    assert (model.threads, stepwell.load(tmp_path / "bundle").threads) == (3, 2)


_IN_A_FOLDER = """
#define _GNU_SOURCE 1
#include <sched.h>
#include <stdio.h>
static int cpus;
static int first_cpus(cpu_set_t *set) {
  CPU_ZERO(set);
  while (cpus--) CPU_SET(cpus, set);
  return 0;
}
#define sched_getaffinity(process, size, set) first_cpus(set)
#define fopen(path, mode) fopen((path) + 1, mode)
#define main example
#include "bundle/main.c"
#undef main
int main(int argc, char **argv) { return cpus = atoi(argv[1]), usual_threads(64); }
"""


def test_a_bundles_example_counts_them_alike(tmp_path):
    require_tools("cc")
    stepwell.compile(layer()).save(tmp_path / "bundle")
    (tmp_path / "probe.c").write_text(_IN_A_FOLDER)
    execute("cc", "probe.c", *tmp_path.glob("bundle/*.a"), "-lm", "-pthread", cwd=tmp_path)
    for name, (files, cpus, expected) in CONTAINERS.items():
        root = write(tmp_path / name, files | {"empty": ""})
        execute(tmp_path / "a.out", cpus, cwd=root, status=expected)
