"""What is written to disk and read back: checkpoints, a run's folder and Hugging Face files."""
