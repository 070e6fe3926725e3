"""What a generic computes: a contraction, a window, a quantisation."""
