"""Random sequences of what users do to a compiled model, held against eager."""
