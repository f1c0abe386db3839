"""The user's command as a source of trials. Nothing here imports torch."""
