"""What runs in which order: levels, stages, the object cache and `compile`."""
