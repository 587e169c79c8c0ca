"""Users' own code: how it is registered, identified, loaded and called."""
