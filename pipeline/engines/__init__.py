"""What runs a node. Each engine owns its refusals, its fusion rules and the code of its tasks."""
