"""Input and output: atomic file writes, configuration files and HTTP."""
