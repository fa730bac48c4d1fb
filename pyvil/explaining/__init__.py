"""Why an image got its class."""
