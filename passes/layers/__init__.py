"""Takes the equal layers of a deep model through the graph passes once."""
