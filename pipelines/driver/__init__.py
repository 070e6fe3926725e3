"""One model's way down, from its options to a program."""
