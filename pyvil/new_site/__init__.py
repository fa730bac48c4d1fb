"""The work at a new site: checking, suggesting labels, adapting and calibrating."""
