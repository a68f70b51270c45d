"""Arrays, input validation, exceptions and threads."""
