"""The generation loop and what it is made of."""
