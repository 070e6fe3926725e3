"""Random legal algorithms and schedules."""

import random
from dataclasses import replace

from stepwell.passes.graph.choose_algorithms import ChooseAlgorithms
from stepwell.passes.preset_schedules import PresetSchedules
from stepwell.pipelines.backends.registry import backend_of
from stepwell.pipelines.records.applying import first_algorithm_pass


def at_random(seed):
    """A pipeline edit that gives each layer and each kernel any point of its space."""
    source = random.Random(seed)

    def drawn(space):
        choice, point = space.traced(lambda knob, options, usual: source.choice(options))
        assert space.checked(point) == choice
        return choice

    def schedule(kernel, module):
        space = backend_of(module).schedule_space(kernel)
        return space and drawn(space)

    def edit(pipeline):
        layers = ChooseAlgorithms(lambda layer: drawn(layer.space))
        pipeline = pipeline.insert_before(first_algorithm_pass(pipeline), layers)
        return replace(pipeline, plan=(*pipeline.plan, PresetSchedules(schedule)))

    return edit
