"""The sharded state and the step that updates it."""
