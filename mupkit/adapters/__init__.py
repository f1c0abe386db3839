"""What is peculiar to one ecosystem: Hugging Face, ZeRO, `mup`."""
