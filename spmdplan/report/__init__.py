"""What a plan or a check found, as typed values, and those values as text and pictures."""
