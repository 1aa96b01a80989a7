"""The user's model as the core sees it: its arrays by path, and its parts."""
