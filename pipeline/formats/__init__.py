"""The formats of source models, which meet in one graph. `table.py` lists them."""
