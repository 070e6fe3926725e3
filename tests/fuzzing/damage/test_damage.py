"""A short campaign of damaged files, on fixed seeds."""

from fuzzing import campaign
from fuzzing.damage.trials import KINDS, LIMITS, prepared


def test_each_damaged_file_gives_an_error_or_a_right_answer():
    with prepared() as trial:
        tally = campaign.run(trial, range(200), LIMITS)
    assert tally.failures == {}
    assert {kind for kind, _ in tally.counts} == KINDS.keys()
    for kind in "model-fields", "npy":
        assert tally.counts[kind, "right"] and tally.counts[kind, "refused"]
