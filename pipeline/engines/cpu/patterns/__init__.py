"""Parts of patterns that several fusion rules match."""
