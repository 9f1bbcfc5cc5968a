"""Recipe configs, and one function for each recipe."""
