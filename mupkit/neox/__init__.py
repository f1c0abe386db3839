"""The built-in GPT-NeoX-style model, and the reader of GPT-NeoX configs."""
