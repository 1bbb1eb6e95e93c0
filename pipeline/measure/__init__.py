"""Times compiled models: beside other runtimes, and task by task."""
