"""GraphEngine's spellings: its option keys, its files and its reports."""
