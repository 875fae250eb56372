"""Records what produced a result: the user's code that it reaches, the files it reads, and the packages in use."""
