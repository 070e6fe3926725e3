"""Models with open shapes, which are compiled as they are called."""
