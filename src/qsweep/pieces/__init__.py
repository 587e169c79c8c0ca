"""Users' own ingredients: how they are declared, named in settings, and known by their code."""
