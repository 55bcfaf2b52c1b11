"""`muster launch`: an owner's whole private run, from files to a model, in one folder."""
