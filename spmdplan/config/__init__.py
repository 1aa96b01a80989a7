"""The TOML config: its schema, and how it is read."""
