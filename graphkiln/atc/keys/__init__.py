"""GraphEngine's options, as spellings of GraphKiln's own."""
