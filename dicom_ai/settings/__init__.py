"""User configuration: the settings file and the inference options."""
