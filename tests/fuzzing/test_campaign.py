"""The runner of campaigns outlives every way in which a trial can fail."""

import os
import time

from fuzzing import campaign


def trial(seed):
    match seed:
        case 1:
            os.abort()
        case 3:
            time.sleep(100)
        case 4:
            raise ValueError("a traceback")
        case 5:
            bytearray(1 << 36)
    return [("odd" if seed % 2 else "even", "passed")]


def test_each_failure_is_laid_to_its_seed():
    tally = campaign.run(trial, range(8), campaign.Limits(seconds=1, memory=1 << 35))
    causes = {1: "SIGABRT", 3: "over 1 s", 4: "a traceback", 5: "MemoryError"}
    assert list(tally.failures) == list(causes)
    assert all(cause in tally.failures[seed] for seed, cause in causes.items())
    assert (tally.trials, tally.counts) == (8, {("even", "passed"): 3, ("odd", "passed"): 1})


def test_the_report_names_the_seed_that_reproduces_a_failure(capsys):
    arguments = campaign.parser("", 3).parse_args(["--seed", "0", "--workers", "2"])
    assert campaign.conduct(trial, arguments) == 1
    report = capsys.readouterr().out
    assert "FAILED: --seed 1 --count 1" in report
    assert report.endswith("      passed\neven       2\n3 trials, 1 failed\n")
