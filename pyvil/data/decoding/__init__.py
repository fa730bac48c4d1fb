"""From one file's bytes to the picture that a network sees."""
