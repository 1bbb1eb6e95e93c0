"""What a user can ask of a build, which every stage reads."""
