"""Plans, audits and runs as pictures, for a notebook or a file. No script runs in them, and they fetch nothing."""
