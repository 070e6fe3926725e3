"""What a bundle offers a C program: its library, its header and an example."""
