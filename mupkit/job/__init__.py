"""From settings to the model, optimizer and batches that a command runs."""
