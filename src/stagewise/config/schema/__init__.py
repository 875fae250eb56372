"""Every setting with its type and default, and the errors for settings that are wrong."""
