"""Stage 2: imports the model, applies the user's shapes, infers shapes, folds and prunes."""
