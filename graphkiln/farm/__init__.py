"""The farm's clients: whatever submits, follows and fetches batches, by hand or by the clock."""
