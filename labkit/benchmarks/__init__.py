"""Other people's tasks and logs."""
