"""The format of a saved model, whatever its target."""
