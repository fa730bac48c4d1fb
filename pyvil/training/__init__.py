"""The one training loop, and the configuration, inputs and checkpoints around it."""

__all__: list[str] = []
