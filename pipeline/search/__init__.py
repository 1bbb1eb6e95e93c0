"""The stage that calibrates a precision, and fits it to a tolerance."""
