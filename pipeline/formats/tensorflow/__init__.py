"""TensorFlow's frozen graphs and SavedModels.

The importer makes one node of each NodeDef. Preprocessing translates it once its inputs' shapes
are known; a node that is not translated keeps its NodeDef, and runs in TensorFlow.
"""
