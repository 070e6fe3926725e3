"""Graph passes, schedules, emitters and lowering for NVIDIA GPUs."""
