"""Tools that check, explain and picture what the engine does."""
