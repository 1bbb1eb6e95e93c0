"""What runs on a worker's machine: its supervisor, Celery, the slots and their isolated stages."""
