"""Living in someone else's process: its cores, stacks, forks, signals and exit."""
