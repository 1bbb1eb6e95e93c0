"""What runs a node. Each engine owns its refusals, its fusion rules and its build steps."""
