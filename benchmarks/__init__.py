"""GraphKiln beside its peers. `python -m benchmarks --help` lists the suites."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
