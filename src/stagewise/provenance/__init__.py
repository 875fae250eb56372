"""What a result is made from: the user's code that it reaches, the files that it reads, and the packages in use."""
