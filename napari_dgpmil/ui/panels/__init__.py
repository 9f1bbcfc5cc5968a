"""The parts of the dock widget. Each reads the workspace in its `refresh` method, and keeps no results of its own."""
