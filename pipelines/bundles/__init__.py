"""What is done to a saved bundle with the compiler's help."""
