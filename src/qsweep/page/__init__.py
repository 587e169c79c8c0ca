"""A study's page, `index.html`: one file that leads from the phase diagram down to a single run."""
