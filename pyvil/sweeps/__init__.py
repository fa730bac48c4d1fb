"""Many runs to one table. The public names are at the top of the package."""

__all__: list[str] = []
