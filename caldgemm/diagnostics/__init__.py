"""These tools check, explain and picture what the engine does."""
