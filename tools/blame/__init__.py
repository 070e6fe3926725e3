"""The experiments behind `stepwell blame`."""
