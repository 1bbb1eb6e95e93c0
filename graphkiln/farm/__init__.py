"""The farm's client: submitting, following and fetching batches."""
