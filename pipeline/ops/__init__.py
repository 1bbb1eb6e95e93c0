"""What each operator means.

A lowering is the one definition: it gives the operator's shapes, its folded value and its code.
"""
