"""Algorithms as generics: Winograd, Fourier, sorting, prefix sums and scatters."""
