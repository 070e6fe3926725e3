"""What every target's emitters share: kernels read as loop nests, and their formulas as code."""
