"""What the tests share: models, references, and ways to look at IR."""
