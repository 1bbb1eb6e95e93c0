"""Parsing the options, and the stage that checks them against the model's signature."""
