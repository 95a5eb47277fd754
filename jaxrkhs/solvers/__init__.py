"""The methods that minimise J, one a file. They take checked inputs, and are not differentiated."""
