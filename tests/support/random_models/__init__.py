"""Models with options, for the tests that need more than one of a kind."""
