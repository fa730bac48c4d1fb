"""A trained run: what it predicts with, what it has used, and how it is stored."""
