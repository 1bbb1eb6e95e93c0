"""Pages for a browser: the farm's read-only dashboard, and the page of one compiled model."""
