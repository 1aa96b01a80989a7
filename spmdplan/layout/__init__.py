"""The values that the planner and the runtime share: rules, layouts, clusters and meshes."""
