"""The tuner: tasks, the search, measurement in worker processes, and the log of records."""
