"""What one strategy costs in memory and time."""
