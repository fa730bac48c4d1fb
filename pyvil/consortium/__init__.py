"""Sites that keep their images: summaries, and PTG's rounds between machines."""
