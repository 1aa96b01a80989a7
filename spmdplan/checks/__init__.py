"""Outside checks on what the planner and the runtime claim."""
