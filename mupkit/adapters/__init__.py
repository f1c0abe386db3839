"""What is peculiar to one ecosystem: Hugging Face, DeepSpeed, `mup`."""
