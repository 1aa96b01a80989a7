"""The traced program, with a logical name on every dimension."""
