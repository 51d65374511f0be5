"""Parts that model.py plugs in."""
