"""`graphkiln atc`: the command line of GraphEngine's offline compiler."""
