"""Events to and from the dictionaries of other programs' protocols."""
