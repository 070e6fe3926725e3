"""All that differs from one target to another, behind one interface."""
