"""Check an unedited training script: run its command at each size, with a watcher inside."""
