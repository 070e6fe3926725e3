"""What the tests share: models, referees, and ways to look at IR."""
