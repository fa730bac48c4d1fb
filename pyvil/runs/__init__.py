"""Making, using and storing trained models. The public names are at the top of the package."""

__all__: list[str] = []
