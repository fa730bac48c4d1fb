"""The networks that turn pixels into features, and how they are loaded."""
